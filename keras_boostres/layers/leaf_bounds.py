"""The bounds within which the leaves of trees stay monotone.

A tree rises with a feature if, at each split on it, no leaf on the left exceeds any on the right.
A bound halfway between the two sides keeps that true, as in XGBoost and scikit-learn.
"""

import numpy as np

from keras_boostres.layers.leaf_masks import LARGEST, LeafOrder, Nodes


class LeafRanges:
    """The least and the greatest of the leaves below each node.

    Args:
        nodes: The structure of a `TreeEnsemble`, whose leaves come last.
        values: One value for each leaf.
        num_features: The width of the trees' input.
    """

    def __init__(self, nodes: Nodes, values: np.ndarray, num_features: int) -> None:
        self.first_leaf = len(nodes.columns) - len(values)
        self.order = LeafOrder(nodes.roots, nodes.successors)
        self.children = self.order.children
        self.num_features = num_features
        # A node reads one of two copies of the features. All categories get one further number.
        is_numeric = nodes.columns < 2 * num_features
        self.features = np.where(is_numeric, nodes.columns % num_features, num_features)
        self.least = np.pad(values, (self.first_leaf, 0))
        self.greatest = self.least.copy()
        for splits in reversed(self.order.levels):
            self.least[splits] = self.least[self.children[splits]].min(axis=1)
            self.greatest[splits] = self.greatest[self.children[splits]].max(axis=1)

    def breaks(self, signs: np.ndarray) -> np.ndarray:
        """Return the splits that do not order their two sides as their feature's sign asks."""
        node_signs, lower, upper = self._sides(signs)
        is_broken = (node_signs != 0) & (self.greatest[lower] > self.least[upper])
        return np.flatnonzero(is_broken[: self.first_leaf])

    def signs(self) -> np.ndarray:
        """Return 1 for each feature with which every tree rises, -1 if each falls, or else 0."""
        features = np.arange(self.num_features)
        rises, falls = (
            ~np.isin(features, self.features[self.breaks(np.full_like(features, sign))])
            for sign in (1, -1)
        )
        return rises.astype(int) - falls

    def bounds(self, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each leaf's floor and ceiling, given each feature's sign: 1, -1 or 0."""
        node_signs, lower, upper = self._sides(signs)
        floor = np.full_like(self.least, -LARGEST)
        ceiling = np.full_like(self.least, LARGEST)
        for splits in self.order.levels:
            floor[self.children[splits]] = floor[splits, None]
            ceiling[self.children[splits]] = ceiling[splits, None]
            ordered = splits[node_signs[splits] != 0]
            middle = (self.greatest[lower[ordered]] + self.least[upper[ordered]]) / 2
            middle = middle.clip(floor[ordered], ceiling[ordered])
            ceiling[lower[ordered]] = floor[upper[ordered]] = middle
        return floor[self.first_leaf :], ceiling[self.first_leaf :]

    def enclosing_bounds(self, signs: np.ndarray) -> np.ndarray:
        """Return `bounds` that change no leaf. Those below a broken order are held as they are.

        LightGBM's "intermediate" and "advanced" methods grow such trees, which are monotone too.
        """
        is_held = np.isin(np.arange(len(self.children)), self.breaks(signs))
        for splits in self.order.levels:
            is_held[self.children[splits]] |= is_held[splits, None]
        leaves = slice(self.first_leaf, None)
        return np.where(is_held[leaves], self.least[leaves], self.bounds(signs))

    def _sides(self, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each node's sign, the child that must be lower, and the other child."""
        node_signs = np.append(signs, 0)[self.features]
        lower, upper = np.where(node_signs[:, None] < 0, self.children[:, ::-1], self.children).T
        return node_signs, lower, upper
