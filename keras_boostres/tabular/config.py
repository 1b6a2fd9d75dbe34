"""Every tuned default of the estimators, as one frozen `AutoConfig`.

`plan.py` turns these into the members of a fit, and benchmarks/tables_ablation.py measures what
each rule is worth. Two words recur:

- The **signal**, from 0 to 1, is how long boosted trees went on gaining on held-out rows. It is 0
  on a noisy table, which they soon overfit.
- The **scale**, from 0 to 1, is the signal times the table's size. Only a large table with a strong
  signal repays large networks and long training.
"""

import dataclasses
from typing import NamedTuple, Self

from keras_boostres.tabular.target_encoding import TargetEncodingConfig


@dataclasses.dataclass(frozen=True)
class BoostingConfig:
    """scikit-learn's histogram boosting.

    Attributes:
        max_trees: In all classes' rounds together. Two classes or a regression get half.
        patience: It stops after so many rounds without a gain.
        rows_a_leaf: A leaf needs a fortieth of the rows, within this range.
        max_features: The share of the features that a split chooses from.
        max_encoded_features: Likewise, if all the features were target encodings. Those say much
            the same, and a split that saw them all would pick the luckiest.
        encoding_bins: A level's target encoding is a little lower in the folds where its targets
            are high, since those are left out of it. Finer splits than these would learn that.
        refit_rounds: All the rows bear this many times the rounds of a validation run.
        poisson_slowdown: A Newton step in log(mean) overshoots a large count. LightGBM damps it
            and scikit-learn does not, so a Poisson loss takes more and smaller steps.
    """

    learning_rate: float = 0.06
    max_trees: int = 2000
    patience: int = 20
    max_leaves: int = 31
    rows_a_leaf: tuple[int, int] = (2, 20)
    l2: float = 1.0
    max_features: float = 0.5
    max_encoded_features: float = 0.15
    encoding_bins: int = 8
    refit_rounds: float = 1.15
    poisson_slowdown: float = 2.5


@dataclasses.dataclass(frozen=True)
class ExtraTreesConfig:
    """Extremely randomised trees, whose number falls as the table grows, to bound their size.

    Attributes:
        trees_times_rows: Their number times the rows that they learn from, within `trees`.
        max_rows: They learn from a sample of a longer table.
        min_features: A split chooses from the square root of the features, but from this many at
            least. A node ends when each choice would make a leaf of one row, so it needs several.
    """

    trees: tuple[int, int] = (16, 64)
    trees_times_rows: int = 200_000
    max_rows: int = 50_000
    min_features: int = 4


class Regularisation(NamedTuple):
    """How one network of the batched ensemble is kept from overfitting.

    Attributes:
        weight_decay: For a run of 4,000 steps. A shorter run decays faster.
        l1: Divided by the square root of the number of rows, as in the lasso.
        noise: On the inputs of 1,000 rows or fewer. It falls with the cube root of their number.
        bin_weight: The weight of the piecewise-linear encoding beside the numbers themselves.
        selectivity: A feature's weight is its importance to a quick forest, to this power.
    """

    name: str
    weight_decay: float
    tree_dropout: float
    l1: float
    noise: float
    bin_weight: float
    selectivity: float


# No one setting suits every table, so each is named for the kind of target that it suits.
_REGULARISATIONS = (
    #               name       decay dropout l1     noise bins selectivity
    Regularisation("exact",    0.05, 0.0,    0.0,   0.0,  0.3, 0.25),
    Regularisation("additive", 0.3,  0.15,   0.01,  0.15, 0.7, 0.4),
    Regularisation("sparse",   0.1,  0.0,    0.5,   0.05, 0.0, 0.5),
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class EnsembleConfig:
    """The batched ensemble of networks. Each pair is for a scale of 0 and of 1.

    Attributes:
        batch_size: It is a 24th of the rows, within this range.
        steps: For 1,000 rows and for 64,000, with no signal. They grow as a power in between.
        steps_for_signal: Are added in proportion to the signal.
        steps_for_length: Are added in full for a signal of 1 and `long_table` rows, and otherwise
            in proportion to the squares of both.
        warm_start_steps: On all the rows, as a share of a validation run's steps.
        warm_start_rate: Likewise, as a share of its learning rate.
        max_networks: How many are kept, which bounds the time to predict.
        steps_worth_a_trace: Networks without weight leave before the warm start, if that saves
            this many steps of one network.
    """

    regularisations: tuple[Regularisation, ...] = _REGULARISATIONS
    num_trees: tuple[int, int] = (3, 5)
    depth: tuple[int, int] = (4, 5)
    width: tuple[int, int] = (48, 64)
    learning_rate: float = 0.014
    batch_size: tuple[int, int] = (64, 256)
    steps: tuple[int, int] = (150, 800)
    steps_for_signal: int = 250
    steps_for_length: int = 1200
    long_table: int = 12_000
    warm_start_steps: tuple[float, float] = (0.3, 1.25)
    warm_start_rate: tuple[float, float] = (0.4, 0.7)
    max_networks: int = 4
    steps_worth_a_trace: int = 500


@dataclasses.dataclass(frozen=True)
class BinsConfig:
    """The piecewise-linear encoding that networks read.

    Attributes:
        rows_a_bin: With fewer, networks use the bins to memorise rows.
        max_encoding_bins: For a target encoding, as in `BoostingConfig.encoding_bins`.
    """

    max_bins: int
    max_bins_in_all: int
    rows_a_bin: int = 250
    max_encoding_bins: int = 6


@dataclasses.dataclass(frozen=True)
class BlendConfig:
    """How members are validated and weighted.

    Attributes:
        folds: A validation run holds out one part in so many, and `max_held_out` rows at most.
        enough_held_out: Further folds are validated until this many rows have been held out.
        bags: The weights are the mean of so many greedy selections, each on reweighted rows, so
            that members which the rows cannot tell apart share their weight.
        bag_shape: Of the gamma distribution of those row weights. A bag is worth about an eighth
            of the rows.
        picks: How many predictors each selection adds up, with repeats.
        min_weight: A predictor with less is not worth its time, and is dropped.
    """

    folds: int = 4
    max_held_out: int = 6000
    enough_held_out: int = 1000
    bags: int = 16
    bag_shape: float = 0.15
    picks: int = 8
    min_weight: float = 0.06


@dataclasses.dataclass(frozen=True)
class NamedModelConfig:
    """A model that the user names. Its `model_options` override the dictionaries.

    Attributes:
        folds: It holds out one part in so many.
        passes: Over the rows, within the range of `steps`.
        batch_size: It is an eighth of the rows, within this range.
        noise: On a ResNet-DT's inputs, for 1,000 rows or fewer. It falls with their square root.
        feature_weights: The (selectivity, bin weight), as in `Regularisation`.
        wide_feature_weights: Those of a table with fewer than `rows_a_feature` rows a feature.
        corrections: The most rounds for which a GrowNet is corrected after its last stage.
        patience: It stops after so many rounds without a gain.
        steps_a_round: The range of the steps in each of a GrowNet's passes.
    """

    folds: int = 7
    passes: int = 45
    steps: tuple[int, int] = (250, 3200)
    batch_size: tuple[int, int] = (32, 256)
    bins: BinsConfig = BinsConfig(max_bins=48, max_bins_in_all=600)
    noise: float = 0.4
    feature_weights: tuple[float, float] = (0.5, 0.5)
    wide_feature_weights: tuple[float, float] = (1.25, 0.25)
    rows_a_feature: int = 15
    corrections: int = 21
    patience: int = 4
    steps_a_round: tuple[int, int] = (16, 120)

    def options_for(self, model: str) -> dict[str, float]:
        """Return a model's default `model_options`."""
        residual = {"learning_rate": 0.01, "weight_decay": 0.1, "tree_dropout": 0.1}
        # Leaves that are only averaged have far to go, and little to overfit with.
        averaged = {"learning_rate": 0.05, "weight_decay": 0.01}
        grownet = {"num_stages": 3, "hidden_units": 96, "members": 4, "dropout": 0.15}
        narrow = {"hidden_units": 48, "members": 1}
        return {
            "resnet_dt": residual,
            "resnet_dt_shared": residual,
            "dndf": averaged,
            "adanet_dt": averaged,
            "grownet": {"learning_rate": 0.02, "weight_decay": 0.1, **grownet},
            "ranking_grownet": {"learning_rate": 0.006, "weight_decay": 0.1, **grownet, **narrow},
        }[model]

    def batch_size_for(self, rows: int) -> int:
        return clip(rows // 128 * 16, self.batch_size)

    def steps_for(self, rows: int) -> int:
        return clip(self.passes * rows // self.batch_size_for(rows), self.steps)


@dataclasses.dataclass(frozen=True)
class QuantileConfig:
    """The boosted trees that predict the scale of a row's error.

    Attributes:
        scale_trees: How many there are, for a model of up to four targets.
        scale_floor: Is added to each error's relative size, so that lucky rows claim some noise.
        folds: Each held-out error is scaled by the trees of the other folds.
        max_rows: They learn from a sample of the held-out rows, if there are more.
    """

    scale_trees: int = 40
    max_leaves: int = 6
    min_leaf_rows: int = 30
    scale_floor: float = 0.05
    folds: int = 3
    max_rows: int = 10_000

    def for_model(self, targets: int, max_steps: int | None) -> Self:
        """Return the settings for each target. Many targets share the time of four."""
        trees = min(self.scale_trees, max(4 * self.scale_trees // targets, 1))
        return dataclasses.replace(self, scale_trees=min(trees, max_steps or trees))


@dataclasses.dataclass(frozen=True)
class AutoConfig:
    """The defaults of `fit`. A member whose section is None stays out of the blend.

    Attributes:
        deep_boosting: A second booster, for a table whose scale is at least `deep_scale`. At a
            scale of 1 it has twice its trees, and the first booster only measures the signal.
        boost_on_levels: Whether another booster splits on the levels of many-valued categories,
            which the first reads through their target encoding alone.
        signal_rounds: The boosting rounds at which the signal is 0, and at which it is 1.
        large_table: The rows times the outputs from which a table counts as large.
    """

    boosting: BoostingConfig = BoostingConfig()
    deep_boosting: BoostingConfig | None = BoostingConfig(
        learning_rate=0.1,
        max_trees=660,
        max_leaves=96,
        rows_a_leaf=(2, 8),
        l2=3,
        max_features=0.25,
    )
    deep_scale: float = 0.3
    boost_on_levels: bool = True
    extra_trees: ExtraTreesConfig | None = ExtraTreesConfig()
    ensemble: EnsembleConfig | None = EnsembleConfig()
    signal_rounds: tuple[int, int] = (80, 280)
    large_table: int = 17_500
    bins: BinsConfig = BinsConfig(max_bins=32, max_bins_in_all=256)
    blend: BlendConfig = BlendConfig()
    target_encoding: TargetEncodingConfig = dataclasses.field(default_factory=TargetEncodingConfig)
    named: NamedModelConfig = NamedModelConfig()
    quantiles: QuantileConfig = QuantileConfig()


def clip(value: int, limits: tuple[int, int]) -> int:
    """Return the value, or the nearer limit if it lies outside them."""
    return min(max(value, limits[0]), limits[1])
