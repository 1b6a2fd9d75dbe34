"""The target encoder, which fits its models so that no row's features have seen its target.

It lies between the columns and the Keras model, because its tables grow in `partial_fit`, which a
Keras variable could not. Explanations swap cells before it, so that encoded pairs follow.
"""

import dataclasses
from typing import Any, Self

import numpy as np

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import AnyRows, Rows
from keras_boostres.tabular.folds import Split, cross_fitting_splits
from keras_boostres.tabular.target_encoding.models import (
    KeyTable,
    LevelMeans,
    SparseRidge,
    operations_for,
)
from keras_boostres.tabular.target_encoding.selection import TermSearch, are_separable

# Every term adds a feature for each target or class, and the ridge only one in all, so the ridge
# can afford more of them.
_MAX_TARGETS_OF_MEANS, _MAX_TARGETS_OF_RIDGE = 8, 32
_MAX_DEVIATIONS = 20  # standardised targets are clipped here, so that no outlier rules a level
_MAX_SEARCH_ROWS = 50_000  # more would only slow down the search for codes and pairs


@dataclasses.dataclass(frozen=True)
class TargetEncodingConfig:
    """The tuned defaults of target encoding.

    Attributes:
        min_rows_to_search: With fewer rows that no validation holds out, no column of numbers is
            taken for codes, and no pair of columns is encoded.
        max_pairs: The most pairs of columns, divided by the number of targets that have means.
        priors: The candidates for the weight, in rows, with which a mean is drawn towards 0.
        default_prior: That weight for a table that is too small to hold rows out.
        penalties: The candidates for the ridge's penalty.
    """

    min_rows_to_search: float = 1000
    max_pairs: int = 24
    priors: tuple[float, ...] = (2.0, 6.0, 20.0, 60.0)
    default_prior: float = 6.0
    penalties: tuple[float, ...] = (0.2, 1.0, 4.0, 16.0)


_DEFAULTS = TargetEncodingConfig()


@dataclasses.dataclass(frozen=True)
class StandardTargets:
    """Turns labels into centred, scaled columns: the targets, or indicators of some `classes`."""

    classes: list[int]
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, classes: list[int]) -> Self:
        columns = _target_columns(rows, classes)
        center = np.average(columns, 0, rows.weights)
        variance = np.average((columns - center) ** 2, 0, rows.weights)
        # Classes share a scale, or a rare one's few rows would stand out most.
        scale = np.sqrt(np.full_like(variance, variance.max()) if classes else variance)
        return cls(classes, center, np.where(scale > 0, scale, 1))

    def __call__(self, rows: Rows) -> np.ndarray:
        standard = (_target_columns(rows, self.classes) - self.center) / self.scale
        return standard.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


@dataclasses.dataclass(frozen=True)
class TargetEncoder:
    """Appends to the columns' features the levels' means and counts, then a ridge's predictions.

    `plan` chooses what to encode, `fit_transform` learns the training rows by cross-fitting, and
    `transform` encodes new rows. The encoder never changes: whatever learns returns a new one.

    The means follow Micci-Barreca, "A preprocessing scheme for high-cardinality categorical
    attributes in classification and prediction problems" (2001).

    Attributes:
        columns: The names of the columns whose keys it reads.
        names: The names of its features.
    """

    columns: list[str]
    names: list[str]
    targets: StandardTargets
    means: LevelMeans
    ridge: SparseRidge

    @classmethod
    def plan(
        cls,
        encoder: ColumnEncoder,
        rows: Rows,
        never_held_out: np.ndarray,
        num_classes: int | None,
        config: TargetEncodingConfig = _DEFAULTS,
    ) -> Self | None:
        """Return an encoder that has learnt nothing yet, or None if no column needs one.

        Args:
            encoder: The fitted columns.
            rows: The training rows.
            never_held_out: Which rows no validation run holds out. They alone choose the codes
                and the pairs, or the validation would flatter that choice.
            num_classes: The number of classes, or None for other targets.
            config: The tuned defaults.
        """
        targets = StandardTargets.fit(rows, _encoded_classes(rows, num_classes))
        num_targets, slots = len(targets.center), encoder.key_slots
        num_means = min(num_targets, _MAX_TARGETS_OF_MEANS)
        wide = [slot for slot, column in slots.items() if column.has_many_levels]
        narrow = [s for s, c in slots.items() if c.num_codes is not None and s not in wide]
        texts = [[slot + 1, slot + c.num_keys] for slot, c in slots.items() if c.num_keys > 1]
        codes, pairs = [], []
        if slots and (count := never_held_out.sum()) >= config.min_rows_to_search:
            sample = rows[np.flatnonzero(never_held_out)[:: count // _MAX_SEARCH_ROWS + 1]]
            labels = StandardTargets.fit(sample, targets.classes)(sample)[:, :num_means]
            search = TermSearch(sample.keys, labels, sample.groups)
            codes = _find_codes(encoder, search, sample.x, bool(num_classes))
            pairs = search.helpful_pairs(wide + codes + narrow)[: config.max_pairs // num_means]
        if not (wide or codes or texts):
            return None

        terms = [[slot, slot] for slot in sorted(wide + codes)] + pairs
        # Beside numbers that are codes, a few narrow columns would not repay their hashing.
        in_ridge = sorted(wide + codes + (narrow if wide or texts else []))
        used = {*in_ridge, *(slot for pair in pairs for slot in pair)}
        return cls(
            [slots[slot].name for slot in sorted(used)],
            _feature_names([[slots[s].name for s in term] for term in terms], num_targets),
            targets,
            LevelMeans.empty(terms, num_means, config.default_prior),
            SparseRidge.empty([[slot, slot] for slot in in_ridge] + pairs, texts, num_targets),
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Restore an encoder from its fields, in which each dataclass has become a dictionary."""
        means, ridge = (
            {**stored[n], "table": KeyTable(**stored[n]["table"])} for n in ("means", "ridge")
        )
        parts = StandardTargets(**stored["targets"]), LevelMeans(**means), SparseRidge(**ridge)
        return cls(stored["columns"], stored["names"], *parts)

    def features(self, keys: Any) -> Any:
        """Return the features of an array of keys or, in an export, of a tensor."""
        parts = [self.means.features(keys)] if self.means.terms else []
        return operations_for(keys).concatenate([*parts, self.ridge.features(keys)], 1)

    def fit_transform(
        self, rows: Rows, rng: np.random.Generator, config: TargetEncodingConfig = _DEFAULTS
    ) -> tuple[Self, Rows]:
        """Return an encoder that has learnt `rows`, and the rows encoded from other folds alone."""
        splits = cross_fitting_splits(rows, rng)
        tuned = self._tune(rows, splits[0], config) if splits else self
        features = self.features(rows.keys)  # a row that is in no fold counts as unseen
        for train, held_out in splits:
            features[held_out] = tuned._fit(rows[train]).features(rows.keys[held_out])
        return tuned._fit(rows), _append(rows, features)

    def transform(self, rows: AnyRows) -> AnyRows:
        """Return rows that it has not learnt from, with its features appended."""
        return _append(rows, self.features(rows.keys))

    def transform_seen(self, rows: Rows) -> Rows:
        """Return rows that it has learnt from, encoded from each other's folds.

        Its own tables would show each of these rows its target.
        """
        blank = dataclasses.replace(
            self,
            means=dataclasses.replace(self.means, table=self.means.table.cleared()),
            ridge=dataclasses.replace(self.ridge, rows=0, table=self.ridge.table.cleared()),
        )
        features = blank.features(rows.keys)
        for train, held_out in cross_fitting_splits(rows, np.random.default_rng(0)):
            features[held_out] = blank.updated(rows[train]).features(rows.keys[held_out])
        return _append(rows, features)

    def updated(self, rows: Rows) -> Self:
        """Return an encoder that has learnt these rows too."""
        data = rows.keys, self.targets(rows), rows.weights
        return dataclasses.replace(
            self, means=self.means.updated(*data), ridge=self.ridge.updated(*data)
        )

    def _fit(self, rows: Rows) -> Self:
        targets = StandardTargets.fit(rows, self.targets.classes)
        return dataclasses.replace(self, targets=targets).updated(rows)

    def _tune(self, rows: Rows, split: Split, config: TargetEncodingConfig) -> Self:
        """Return a copy with the priors and the penalty that do best on one split."""
        train, held_out = rows[split[0]], rows[split[1]]
        targets = StandardTargets.fit(train, self.targets.classes)
        data, expected = (train.keys, targets(train), train.weights), targets(held_out)

        def error(ridge: SparseRidge) -> float:
            predicted = ridge.updated(*data).features(held_out.keys)
            return held_out.weights @ np.sum((predicted - expected) ** 2, axis=1)

        ridges = [dataclasses.replace(self.ridge, penalty=each) for each in config.penalties]
        priors = self.means.updated(*data).best_priors(
            held_out.keys, expected, held_out.weights, config.priors
        )
        means = dataclasses.replace(self.means, priors=priors)
        return dataclasses.replace(self, means=means, ridge=min(ridges, key=error))


def _find_codes(
    encoder: ColumnEncoder, search: TermSearch, x: np.ndarray, has_classes: bool
) -> list[int]:
    """Return the slots of the columns of whole numbers that turn out to be codes."""
    features = encoder.first_features
    codes = [
        slot
        for slot, column in encoder.key_slots.items()
        if column.num_codes is None and search.are_codes(slot, x[:, features[column.name]])
    ]
    return [] if codes and has_classes and are_separable(x, search.targets) else codes


def _feature_names(terms: list[list[str]], num_targets: int) -> list[str]:
    """Return the names of the features, given the names of each term's two columns."""
    suffixes = [f" {number + 1}" if num_targets > 1 else "" for number in range(num_targets)]
    statistics = [*(f"target mean{each}" for each in suffixes[:_MAX_TARGETS_OF_MEANS]), "count"]
    names = [
        f"{' with '.join(dict.fromkeys(term))} ({each})" for term in terms for each in statistics
    ]
    return names + [f"levels and words (ridge{each})" for each in suffixes]


def _append(rows: AnyRows, features: np.ndarray) -> AnyRows:
    return dataclasses.replace(rows, x=np.hstack([rows.x, features]))


def _encoded_classes(rows: Rows, num_classes: int | None) -> list[int]:
    """Return the classes that get indicators: the second of two, or else the most frequent."""
    if num_classes in (None, 2):
        return [1] if num_classes else []
    counts = np.bincount(rows.y[:, 0].astype(int))
    return np.argsort(-counts, kind="stable")[:_MAX_TARGETS_OF_RIDGE].tolist()


def _target_columns(rows: Rows, classes: list[int]) -> np.ndarray:
    return (rows.y == classes if classes else rows.y[:, :_MAX_TARGETS_OF_RIDGE]).astype(float)
