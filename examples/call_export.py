"""Call the quickstart's export with TensorFlow alone: python call_export.py saved_models/digits"""

import sys
from pathlib import Path

import tensorflow as tf
from sklearn.datasets import load_digits

latest = max(Path(sys.argv[1]).glob("[0-9]*"), key=lambda version: int(version.name))
served = tf.saved_model.load(latest)

digits = load_digits()
pixels = tf.constant(digits.images[:10, :, :, None] * 255 / 16, tf.float32)
answer = served.signatures["serving_default"](images=pixels)

print("The images show:", *digits.target[:10])
print("The export says:", *(label.decode() for label in answer["label"].numpy()))
