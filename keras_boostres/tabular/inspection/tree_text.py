"""One tree of a model, with its splits and leaves in words."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres.layers import NeuralTree
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.fitted.table_model import TableModel

_TERMS_SHOWN, _CATEGORIES_SHOWN = 2, 3


@dataclasses.dataclass
class Node:
    """A leaf, or a split whose first child takes the rows for which `text` holds."""

    text: str
    children: Callable[[], list["Node"]] | None = None  # called on demand: a tree may be huge


@dataclasses.dataclass
class Wording:
    """How to name features and classes, and how to write a feature's value."""

    feature_names: Sequence[str] = ()
    class_names: Sequence[Any] = ()
    format_cell: Callable[[int, float], str] | None = None

    def name(self, feature: int) -> str:
        return str(self.feature_names[feature]) if len(self.feature_names) else f"x{feature}"

    def value(self, feature: int, value: float) -> str:
        return self.format_cell(feature, value) if self.format_cell else f"{value:.4g}"


def trees_in(part: keras.Layer, wording: Wording) -> Iterator[Node]:
    """Yield the roots of all trees in the model's order, but a blend's plain trees first."""
    if isinstance(part, TableModel):
        expanded = Wording(_expanded_names(part.expansion, wording), wording.class_names)
        for layer in sorted(part.members, key=lambda layer: not isinstance(layer, TreeEnsemble)):
            yield from trees_in(layer, wording if isinstance(layer, TreeEnsemble) else expanded)
        return
    for layer in layers_within(part):
        if isinstance(layer, TreeEnsemble):
            yield from _ImportedTrees(layer, wording).roots()
        elif isinstance(layer, NeuralTree):
            yield from _neural_trees(layer, wording)


def _expanded_names(expansion: FeatureExpansion, wording: Wording) -> list[str]:
    """Name the networks' inputs: the numbers, their piecewise-linear bins, and the indicators."""
    names = [wording.name(feature) for feature in expansion.numeric]
    for feature, start, _ in expansion.bins.numpy():
        names.append(f"[{wording.name(int(feature))} > {wording.value(int(feature), start)}]")
    for feature, code in expansion.indicators.numpy():
        value = "missing" if code < 0 else wording.value(int(feature), code)
        names.append("unused" if code == np.inf else f"[{wording.name(int(feature))}: {value}]")
    return names


class _ImportedTrees:
    """Reads the nodes of a `TreeEnsemble` from its weights."""

    def __init__(self, trees: TreeEnsemble, wording: Wording) -> None:
        self.trees, self.wording = trees, wording
        self.arrays = {weight.name: weight.numpy() for weight in trees.weights}
        self.leaf_values = keras.ops.convert_to_numpy(trees.bounded_leaves())
        self.first_leaf = trees.num_nodes - trees.num_leaves

    def roots(self) -> Iterator[Node]:
        return map(self._node, self.arrays["roots"])

    def _node(self, node: int) -> Node:
        if node >= self.first_leaf:
            values = self.leaf_values[node - self.first_leaf]
            return Node(_leaf_text(values, self.trees.link == "mean_distribution", self.wording))
        children = self.arrays["successors"][2 * node : 2 * node + 2]
        return Node(self._split_text(node), lambda: list(map(self._node, children)))

    def _split_text(self, node: int) -> str:
        block, feature = divmod(self.arrays["columns"][node], self.trees.num_features)
        if block == 2:
            return self._category_text(node, feature)
        threshold = float(self.arrays["thresholds"][node])
        if threshold > 1e38:
            return f"{self.wording.name(feature)}\nis not missing"
        if "shifts" in self.arrays:
            threshold += float(self.arrays["shifts"][node] * self.arrays["widths"][node])
        return f"{self.wording.name(feature)}\n≤ {self.wording.value(feature, threshold)}"

    def _category_text(self, node: int, position: int) -> str:
        feature, codes = self.trees.categorical_features[position], self.arrays["vocabularies"]
        codes = codes[position][~np.isnan(codes[position])]
        start = self.arrays["category_offsets"][node] + 2  # after unknown and missing
        left = codes[self.arrays["category_goes_right"][start : start + len(codes)] == 0]
        labels = dict(self.trees.category_labels).get(feature)
        names = [labels[int(c)] if labels else self.wording.value(feature, c) for c in left]
        shown = [*names[:_CATEGORIES_SHOWN], *["…"] * (len(names) > _CATEGORIES_SHOWN)]
        return f"{self.wording.name(feature)} in\n" + ",\n".join(map(str, shown))


def _neural_trees(layer: NeuralTree, wording: Wording) -> Iterator[Node]:
    kernels, biases, leaves = (
        keras.ops.convert_to_numpy(tensor).astype(float)
        for tensor in (layer.node.split_kernel(), layer.node.bias, layer.leaf_values)
    )
    is_distribution = layer.leaves == "distribution"
    if is_distribution:
        leaves = keras.ops.convert_to_numpy(keras.ops.softmax(leaves))
    if not layer.node.num_trees:
        kernels, biases, leaves = kernels[None], biases[None], leaves[None]
    # A residual tree reads the stream that it adds to, and not the features.
    reads_stream = layer.leaves != "distribution" and layer.units == kernels.shape[1]
    name = "stream{}".format if reads_stream else wording.name

    def node(tree: int, index: int) -> Node:
        if index >= biases.shape[1]:
            return Node(_leaf_text(leaves[tree, index - biases.shape[1]], is_distribution, wording))
        weights = kernels[tree, :, index]
        read = np.argsort(-np.abs(weights))[: np.count_nonzero(weights)]
        terms = [f"{weights[feature]:+.2g} {name(feature)}" for feature in read[:_TERMS_SHOWN]]
        last = f"{'+ … ' * (len(read) > _TERMS_SHOWN)}≥ {0 - biases[tree, index]:.2g}"
        return Node("\n".join([*terms, last]), lambda: [node(tree, 2 * index + i) for i in (1, 2)])

    return (node(tree, 0) for tree in range(len(kernels)))


def _leaf_text(values: np.ndarray, is_distribution: bool, wording: Wording) -> str:
    if is_distribution:
        best = int(values.argmax())
        label = wording.class_names[best] if len(wording.class_names) else f"class {best}"
        return f"{label}\n{values[best]:.0%}"
    return f"{values[0]:+.3g}" if len(values) == 1 else f"norm {np.linalg.norm(values):.2g}"
