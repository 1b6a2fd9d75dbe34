"""GrowNet on images: small learners boost the features of a convolutional stem."""

import keras

import keras_boostres as kb

digits = kb.data.read_images("digits")
train, test = digits["train"], digits["test"]
stem = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="images"),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
    ]
)
model = kb.zoo.grownet(stem=stem, objective="multiclass", num_classes=10, num_stages=4)
model.compile(keras.optimizers.Adam(0.01))
model.fit(train.pixels, train.labels, verbose=0)

for stage, probabilities in enumerate(kb.staged_predict(model, test.pixels), 1):
    print(f"Accuracy at stage {stage}: {(probabilities.argmax(axis=1) == test.labels).mean():.3f}")
