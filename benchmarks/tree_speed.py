"""Forward and backward through 15 residual trees: python benchmarks/tree_speed.py"""

import keras
import tensorflow as tf
from common import median_seconds, record

import keras_boostres as kb

TREES, WIDTH, BATCH = 15, 64, 256


def ours(tree, x):
    return tree(x)


def literal_q(tree, x):
    z = x @ tree.node.kernel + tree.node.bias
    routes = tf.math.log_sigmoid(tf.concat([z, -z], 1))
    return tf.exp(routes @ tree.node.routing_matrix) @ tree.leaf_values


def mlp(tree, x):
    hidden = tf.nn.relu(x @ tree.node.kernel + tree.node.bias)
    return hidden @ tree.leaf_values[1:]


def gradient_step(module, trees, jit_compile):
    weights = [weight.value for tree in trees for weight in tree.trainable_weights]
    inputs = keras.random.normal((BATCH, WIDTH))

    @tf.function(jit_compile=jit_compile)
    def step(x):
        with tf.GradientTape() as tape:
            for tree in trees:
                x = x + module(tree, x)
            loss = tf.reduce_mean(x**2)
        return tape.gradient(loss, weights)

    return lambda: step(inputs)[0].numpy()


def measure(depth):
    trees = [kb.layers.NeuralTree(depth, WIDTH) for _ in range(TREES)]
    for tree in trees:
        tree.build((BATCH, WIDTH))
    steps = {
        f"{module.__name__}_{'xla' if xla else 'graph'}_ms": gradient_step(module, trees, xla)
        for module in (ours, literal_q, mlp)
        for xla in (False, True)
    }
    timings = median_seconds(steps, rounds=7, repeats=10)
    return {"depth": depth} | {name: round(1e3 * value, 2) for name, value in timings.items()}


record("tree_speed", [measure(5), measure(8)])
