"""Small classifiers and rows, which the tests of early exit share."""

import keras
import numpy as np
from keras import layers, ops

import keras_boostres as kb

X = np.random.default_rng(0).normal(size=(1500, 4)).astype("float32")


class Block(layers.Layer):
    """As tutorials write one: its additions are inside `call`, and it has no `get_config`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.attention, self.dense = layers.MultiHeadAttention(1, 4), layers.Dense(4, "tanh")

    def build(self, shape):
        self.attention.build(shape, shape)
        self.dense.build(shape)

    def call(self, x):
        x = x + ops.tanh(self.attention(x, x))
        return x + self.dense(x)


class Encoder(layers.Layer):
    """It holds its blocks in a list, and reads a weight of its own through a slice."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.blocks = [Block() for _ in range(3)]
        self.shifts = self.add_weight((2, 4), "normal")

    def build(self, shape):
        for block in self.blocks:
            block.build(shape)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x * (1 + 9 * self.shifts[0])


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 12, (count, 6)) * (np.arange(6) < rng.integers(1, 7, (count, 1)))
    return {"tokens": tokens.astype("int32"), "age": rng.normal(0, 0.1, (count, 1))}


def mlp(head, blocks=3):
    x = inputs = keras.Input((4,), name="features")
    for _ in range(blocks):
        x = x + 0.5 * layers.Dense(4, "tanh")(x)
    return keras.Model(inputs, head(x))


def with_exits(model, data, **options):
    return kb.early_exit(model, data=data, **{"max_disagreement": 0.02, "verbose": 0} | options)


def disagreement(model, fast, x):
    return np.mean(fast.predict(x, 500, verbose=0).argmax(1) != np.argmax(model(x), 1))
