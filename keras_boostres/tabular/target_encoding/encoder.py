"""The target encoder."""

import dataclasses
from typing import Any, Self

import numpy as np

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.folds import Split, cross_fitting_splits
from keras_boostres.tabular.rows import AnyRows, Rows
from keras_boostres.tabular.target_encoding import selection
from keras_boostres.tabular.target_encoding.models import (
    KeyTable,
    LevelMeans,
    SparseRidge,
    operations_for,
)

MOST_TARGETS = 32
_FURTHEST = 20  # standard deviations


@dataclasses.dataclass(frozen=True)
class StandardTargets:
    """Labels as centred, scaled columns: the targets, or indicators of some `classes`."""

    classes: list[int]
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rows: Rows, classes: list[int]) -> Self:
        columns = _columns(rows, classes)
        center = np.average(columns, 0, rows.weights)
        variance = np.average((columns - center) ** 2, 0, rows.weights)
        # Classes share a scale, or a rare one's few rows would stand out most.
        scale = np.sqrt(np.full_like(variance, variance.max()) if classes else variance)
        return cls(classes, center, np.where(scale > 0, scale, 1))

    def __call__(self, rows: Rows) -> np.ndarray:
        standard = (_columns(rows, self.classes) - self.center) / self.scale
        return standard.clip(-_FURTHEST, _FURTHEST)


def leading_classes(rows: Rows, num_classes: int | None) -> list[int]:
    """The second of two, and otherwise the most frequent first."""
    if num_classes in (None, 2):
        return [1] if num_classes else []
    counts = np.bincount(rows.y[:, 0].astype(int))
    return np.argsort(-counts, kind="stable")[:MOST_TARGETS].tolist()


def _columns(rows: Rows, classes: list[int]) -> np.ndarray:
    return (rows.y == classes if classes else rows.y[:, :MOST_TARGETS]).astype(float)


_MOST_MEANS = 8  # targets that each level has a mean of
_PENALTIES = (0.2, 1.0, 4.0, 16.0)


@dataclasses.dataclass(frozen=True)
class TargetEncoder:
    """Features that follow the encoder's: levels' means and counts, then the ridge's predictions.

    Attributes:
        columns: Those whose keys it reads.
        names: Of its features.
    """

    columns: list[str]
    names: list[str]
    targets: StandardTargets
    means: LevelMeans
    ridge: SparseRidge

    @classmethod
    def plan(
        cls, encoder: ColumnEncoder, rows: Rows, unjudged: np.ndarray, num_classes: int | None
    ) -> Self | None:
        """Statistics that have learnt nothing yet, or None if no column needs any.

        Only the `unjudged` rows, which no validation holds out, choose codes and pairs.
        """
        targets = StandardTargets.of(rows, leading_classes(rows, num_classes))
        width, slots = len(targets.center), encoder.key_slots
        means = min(width, _MOST_MEANS)
        wide = [slot for slot, column in slots.items() if column.has_many_levels]
        narrow = [
            s for s, column in slots.items() if column.num_codes is not None and s not in wide
        ]
        pairs = []
        if slots and unjudged.sum() >= selection.FEWEST_ROWS:
            sample = rows[np.flatnonzero(unjudged)[:: unjudged.sum() // selection.MOST_ROWS + 1]]
            owners = np.arange(len(sample)) if sample.groups is None else sample.groups
            labels = StandardTargets.of(sample, targets.classes)(sample)[:, :means]
            found, features = (
                selection.Evidence(sample.keys, labels, owners),
                encoder.first_features,
            )
            codes = [
                slot
                for slot, column in slots.items()
                if column.num_codes is None
                and found.are_codes(slot, sample.x[:, features[column.name]])
            ]
            if codes and not (num_classes and selection.are_plain_classes(sample.x, labels)):
                wide += codes
            pairs = found.helpful_pairs(wide + narrow)[: selection.MOST_PAIRS // means]
        texts = [[slot + 1, slot + c.num_keys] for slot, c in slots.items() if c.num_keys > 1]
        if not (wide or texts):
            return None

        terms = [[slot, slot] for slot in sorted(wide)] + pairs
        labels_of = [f" {number + 1}" * (width > 1) for number in range(width)]
        names = [
            f"{' with '.join(dict.fromkeys(slots[slot].name for slot in term))} ({what})"
            for term in terms
            for what in [*(f"target mean{label}" for label in labels_of[:means]), "count"]
        ]
        names += [f"levels and words (ridge{label})" for label in labels_of]
        # Beside numbers that are codes, a few narrow columns would not repay their hashing.
        has_categories = bool(texts) or any(slots[slot].num_codes is not None for slot in wide)
        singles = sorted(wide + narrow * has_categories)
        used = {*singles, *(slot for pair in pairs for slot in pair)}
        return cls(
            [slots[slot].name for slot in sorted(used)],
            names,
            targets,
            LevelMeans.empty(terms, means),
            SparseRidge.empty([[slot, slot] for slot in singles] + pairs, texts, width),
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        means, ridge = (
            {**stored[n], "table": KeyTable(**stored[n]["table"])} for n in ("means", "ridge")
        )
        parts = StandardTargets(**stored["targets"]), LevelMeans(**means), SparseRidge(**ridge)
        return cls(stored["columns"], stored["names"], *parts)

    def features(self, keys: Any) -> Any:
        """Of an array of keys, or in an export of a tensor."""
        parts = [self.means.features(keys)] if self.means.terms else []
        return operations_for(keys).concatenate([*parts, self.ridge.features(keys)], 1)

    def transform(self, rows: AnyRows) -> AnyRows:
        """Rows that it has not learnt from, with their statistics."""
        return dataclasses.replace(rows, x=np.hstack([rows.x, self.features(rows.keys)]))

    def updated(self, rows: Rows) -> Self:
        data = rows.keys, self.targets(rows), rows.weights
        return dataclasses.replace(
            self, means=self.means.updated(*data), ridge=self.ridge.updated(*data)
        )

    def fit_transform(self, rows: Rows, rng: np.random.Generator) -> tuple[Self, Rows]:
        """A plan that has learnt `rows`; and the rows, each with statistics of other rows alone."""
        splits = cross_fitting_splits(rows, rng)
        plan = self._tuned(rows, splits[0]) if splits else self
        features = self.features(rows.keys)  # those of unseen levels
        for train, held_out in splits:
            features[held_out] = plan._fitted(rows[train]).features(rows.keys[held_out])
        return plan._fitted(rows), dataclasses.replace(rows, x=np.hstack([rows.x, features]))

    def transform_seen(self, rows: Rows) -> Rows:
        """Give rows that it has learnt from the statistics of each other, in folds.

        Its own tables would show each row its target.
        """
        blank = dataclasses.replace(
            self,
            means=dataclasses.replace(self.means, table=self.means.table.emptied()),
            ridge=dataclasses.replace(self.ridge, rows=0, table=self.ridge.table.emptied()),
        )
        features = blank.features(rows.keys)
        for train, held_out in cross_fitting_splits(rows, np.random.default_rng(0)):
            features[held_out] = blank.updated(rows[train]).features(rows.keys[held_out])
        return dataclasses.replace(rows, x=np.hstack([rows.x, features]))

    def _fitted(self, rows: Rows) -> Self:
        targets = StandardTargets.of(rows, self.targets.classes)
        return dataclasses.replace(self, targets=targets).updated(rows)

    def _tuned(self, rows: Rows, split: Split) -> Self:
        """With the smoothing and the penalty that suit one split."""
        train, held_out = rows[split[0]], rows[split[1]]
        targets = StandardTargets.of(train, self.targets.classes)

        def error(ridge: SparseRidge) -> float:
            predicted = ridge.updated(train.keys, targets(train), train.weights).features(
                held_out.keys
            )
            return held_out.weights @ np.sum((predicted - targets(held_out)) ** 2, axis=1)

        ridges = [dataclasses.replace(self.ridge, penalty=penalty) for penalty in _PENALTIES]
        means = self.means.updated(train.keys, targets(train), train.weights)
        priors = means.best_priors(held_out.keys, targets(held_out), held_out.weights)
        means = dataclasses.replace(self.means, priors=priors)
        return dataclasses.replace(self, means=means, ridge=min(ridges, key=error))
