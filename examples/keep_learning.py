"""Import fitted trees, and go on training them in Keras."""

import keras
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier

import keras_boostres as kb

x, y = load_digits(return_X_y=True)
old, new, test = slice(300), slice(300, 1400), slice(1400, None)

trees = HistGradientBoostingClassifier(max_iter=20).fit(x[old], y[old])
model = kb.trees.soften(kb.from_trees(trees), x[old])
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x[new], y[new], epochs=3, verbose=0)

print(f"Frozen: {trees.score(x[test], y[test]):.3f}")
print(f"Updated: {model.evaluate(x[test], y[test], verbose=0)[1]:.3f}")
