"""Make a trained classifier faster, without labels: a small ResNet on scikit-learn's digits."""

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_boostres as kb

keras.utils.set_random_seed(0)
pixels, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
x, y = pixels[order].astype("float32") / 16, labels[order]

# Any trained model will do. Nothing in this one comes from keras_boostres.
hidden = keras.layers.Dense(128)(inputs := keras.Input((64,)))
for _ in range(4):
    hidden = hidden + keras.layers.Dense(128)(keras.layers.Dense(2048, "relu")(hidden))
model = keras.Model(inputs, keras.layers.Dense(10, "softmax")(hidden))
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x[:500], y[:500], epochs=4, verbose=0)

fast = kb.early_exit(model, data=x[500:1500], max_disagreement=0.02)
fast.report(x[1500:])

for name, each in [("Model", model), ("Early exit", fast)]:
    accuracy = np.mean(each.predict(x[1500:], verbose=0).argmax(axis=1) == y[1500:])
    print(f"{name} accuracy: {accuracy:.3f}")
