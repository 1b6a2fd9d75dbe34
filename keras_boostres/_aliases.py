from keras_boostres._legacy import pickles  # noqa: F401
