"""Forward and backward through 15 residual trees: python benchmarks/tree_speed.py"""

import concurrent.futures
import multiprocessing
import os

import jax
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
    hidden = keras.ops.relu(keras.ops.matmul(x, tree.node.kernel) + tree.node.bias)
    return hidden @ tree.leaf_values[1:]


def loss(module, trees, x):
    for tree in trees:
        x = x + module(tree, x)
    return keras.ops.mean(x**2)


def tensorflow_step(module, trees, jit_compile):
    weights = [weight.value for tree in trees for weight in tree.trainable_weights]
    inputs = keras.random.normal((BATCH, WIDTH))

    @tf.function(jit_compile=jit_compile)
    def step(x):
        with tf.GradientTape() as tape:
            value = loss(module, trees, x)
        return tape.gradient(value, weights)

    return lambda: step(inputs)[0].numpy()


def jax_step(module, trees):
    weights = [weight for tree in trees for weight in tree.trainable_weights]
    arguments = [weight.value for weight in weights], keras.random.normal((BATCH, WIDTH))

    @jax.jit
    @jax.grad
    def step(values, x):
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            return loss(module, trees, x)

    return lambda: jax.block_until_ready(step(*arguments))


def milliseconds(depth):
    trees = [kb.layers.NeuralTree(depth, WIDTH) for _ in range(TREES)]
    for tree in trees:
        tree.build((BATCH, WIDTH))
    if keras.backend.backend() == "jax":
        steps = {f"{module.__name__}_jax_ms": jax_step(module, trees) for module in (ours, mlp)}
    else:
        steps = {
            f"{module.__name__}_{'xla' if xla else 'graph'}_ms": tensorflow_step(module, trees, xla)
            for module in (ours, literal_q, mlp)
            for xla in (False, True)
        }
    timings = median_seconds(steps, rounds=7, repeats=10)
    return {name: round(1e3 * value, 2) for name, value in timings.items()}


def on_backend(backend, depth):
    """A process has one Keras backend."""
    os.environ["KERAS_BACKEND"] = backend
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(milliseconds, depth).result()


if __name__ == "__main__":
    rows = [{"depth": d} | on_backend("tensorflow", d) | on_backend("jax", d) for d in (5, 8)]
    record("tree_speed", rows)
