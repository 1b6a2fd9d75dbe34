import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import log_expit

import keras_boostres as kb

X = np.random.default_rng(0).normal(size=(7, 6)).astype("float32")


def test_routing_matrix_has_the_documented_order():
    left = [[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]
    right = [[0, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_array_equal(kb.layers.NeuralTreeNode(2).routing_matrix, left + right)


@pytest.mark.parametrize("num_trees", [None, 2])
@pytest.mark.parametrize("depth", [1, 2, 3, 10])
def test_leaf_probabilities_equal_the_q_formula(depth, num_trees):
    node = kb.layers.NeuralTreeNode(depth, num_trees=num_trees, temperature=0.5)
    node.build(X.shape)
    node.bias.assign(np.random.normal(size=node.bias.shape))
    z = (np.einsum("rf,...fn->r...n", X, node.kernel.numpy()) + node.bias.numpy()) / 0.5
    expected = np.exp(log_expit(np.concatenate([z, -z], -1)) @ node.routing_matrix)
    np.testing.assert_allclose(node(X), expected, atol=1e-6)
    np.testing.assert_allclose(np.sum(node(X), -1), 1, atol=1e-5)


def test_hard_axis_aligned_routing_is_a_walk_down_the_tree():
    node = kb.layers.NeuralTreeNode(3, hard=True, splits="axis")
    reached, kernel = node(X).numpy(), node.kernel.numpy()
    for row, leaves in zip(X, reached, strict=True):
        at = 0
        while at < 7:
            feature = np.abs(kernel[:, at]).argmax()
            at = 2 * at + (1 if row[feature] * kernel[feature, at] >= 0 else 2)
        np.testing.assert_array_equal(leaves, np.eye(8)[at - 7])


def test_linear_leaves_see_only_their_trees_features():
    tree = kb.layers.NeuralTree(2, 3, leaves="linear", num_trees=4, feature_fraction=0.5)
    tree.build(X.shape)
    tree.leaf_slopes.assign(np.random.normal(size=tree.leaf_slopes.shape))
    mask = tree.node.feature_mask.numpy()[..., 0]
    assert (mask.sum(1) == 3).all()
    leaves = np.einsum("rf,tf,tlfu->rtlu", X, mask, tree.leaf_slopes) + tree.leaf_values.numpy()
    np.testing.assert_allclose(tree(X), np.einsum("rtl,rtlu->rtu", tree.node(X), leaves), atol=1e-5)
    np.testing.assert_allclose(tree(X * mask[0])[:, 0], tree(X)[:, 0], atol=1e-6)


@pytest.mark.backends
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_deep_trees_stay_finite_at_huge_logits(precision, policy):
    policy(precision)
    inputs = keras.Input((6,))
    model = keras.Model(
        inputs, kb.layers.ShrinkageAdd()([inputs, kb.layers.NeuralTree(8, 6)(inputs)])
    )
    model.compile(keras.optimizers.SGD(1e-6), "mae", auto_scale_loss=False)
    x = np.sign(X) * 1e4
    assert np.isfinite(model.train_on_batch(x, X))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert ops.all(ops.isfinite(model(x)))
