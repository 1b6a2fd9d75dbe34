"""Train a ResNet on whatever this machine or cluster has: run the same script on each worker."""

import keras_boostres as kb

strategy = kb.distribute.get_strategy()
digits = kb.data.read_images("digits")

with strategy.scope():
    model = kb.zoo.resnet(8, input_shape=(8, 8, 1), batch_norm_momentum=0.9)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

batches = digits["train"].batches(32 * strategy.num_replicas_in_sync, shuffle=True)
model.fit(batches, epochs=3, shuffle=False, verbose=2)
print("Test accuracy:", model.evaluate(digits["test"].batches(), verbose=0)[1])
print("Export:", kb.export(model, "saved_models/digits"))  # only the chief writes
