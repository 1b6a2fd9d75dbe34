"""Which members `auto` tries, and with what settings. Every function here is pure."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from keras_boostres.tabular.config import AutoConfig, BoostingConfig, EnsembleConfig, clip
from keras_boostres.tabular.members import BoostedTrees, ExtraTrees, Member, NetworkEnsemble


class TableShape(NamedTuple):
    """All that a plan may know of a table and of the user's limits.

    Attributes:
        outputs: The classes less one, or the targets.
        tree_loss: The name of scikit-learn's loss for the objective, or None for a blend that
            has no imported trees.
        has_many_levels: Whether some category has so many levels that it is target-encoded.
        is_monotone: Whether there are monotone constraints.
        max_steps: The user's cap on each member's steps or rounds.
    """

    rows: int
    outputs: int
    tree_loss: str | None
    has_many_levels: bool = False
    is_monotone: bool = False
    max_steps: int | None = None

    def capped(self, steps: float) -> int:
        return max(round(min(steps, self.max_steps or steps)), 1)


def first_booster(config: AutoConfig, shape: TableShape) -> BoostedTrees | None:
    """Return the member that is validated first, since its result decides the rest of the plan."""
    if shape.tree_loss is None:
        return None
    booster = _booster("boosted_trees", config.boosting, shape)
    if shape.rows < config.large_table or not _has_deep_booster(config, shape, scale=1):
        return booster
    # If it is still gaining after so many rounds, the deep booster will do better than the rest.
    enough = round(booster.slowdown * config.signal_rounds[1]) + booster.patience
    return dataclasses.replace(booster, max_rounds=min(booster.max_rounds, enough))


def make_plan(
    config: AutoConfig,
    shape: TableShape,
    boosting_rounds_used: float | None,
    has_time_for_networks: bool = True,
) -> list[Member]:
    """Return the members that join the first booster.

    Args:
        boosting_rounds_used: The first booster's best round on held-out rows, averaged over the
            folds. It is None if there was no booster, or nothing to validate it on.
    """
    signal = _signal(config, shape, boosting_rounds_used)
    scale = signal * min(shape.rows * shape.outputs / config.large_table, 1)
    members: list[Member] = []
    if shape.tree_loss and shape.has_many_levels and config.boost_on_levels:
        members.append(_booster("boosted_trees_on_levels", config.boosting, shape, on_levels=True))
    if (deep := config.deep_boosting) and _has_deep_booster(config, shape, scale):
        deep = dataclasses.replace(deep, max_trees=round(deep.max_trees * (1 + scale**2)))
        members.append(_booster("deep_boosted_trees", deep, shape))
    # A forest predicts means, and scikit-learn cannot constrain one that has missing values.
    predicts_mean = shape.tree_loss in ("log_loss", "squared_error")
    if (forest := config.extra_trees) and predicts_mean and not shape.is_monotone:
        trees = clip(forest.trees_times_rows // min(shape.rows, forest.max_rows), forest.trees)
        members.append(ExtraTrees(forest, shape.capped(trees)))
    if config.ensemble and (has_time_for_networks or not shape.tree_loss):
        members.append(_ensemble(config.ensemble, shape, signal, scale))
    return members


def _signal(config: AutoConfig, shape: TableShape, boosting_rounds_used: float | None) -> float:
    """Return the signal that `config.py` describes. An unknown one is taken to be middling."""
    booster = first_booster(config, shape)
    if booster is None or boosting_rounds_used is None:
        return 0.4
    if boosting_rounds_used > booster.max_rounds - booster.patience:
        return 1.0
    # Each class has trees of its own, where a network must learn them all in the same steps.
    rounds = boosting_rounds_used / booster.slowdown * math.sqrt(shape.outputs)
    return float(np.interp(rounds, config.signal_rounds, [0, 1]))


def _has_deep_booster(config: AutoConfig, shape: TableShape, scale: float) -> bool:
    """Return whether deep trees repay their time, which each further class multiplies."""
    has_trees = shape.tree_loss is not None and config.deep_boosting is not None
    return has_trees and scale >= config.deep_scale * shape.outputs


def _booster(
    name: str, config: BoostingConfig, shape: TableShape, *, on_levels: bool = False
) -> BoostedTrees:
    slowdown = config.poisson_slowdown if shape.tree_loss == "poisson" else 1.0
    rounds = shape.capped(slowdown * config.max_trees / (shape.outputs + 1))
    return BoostedTrees(name, config, rounds, slowdown, on_levels)


def _ensemble(
    config: EnsembleConfig, shape: TableShape, signal: float, scale: float
) -> NetworkEnsemble:
    def by_scale(ends: tuple[float, float]) -> float:
        return ends[0] + scale**2 * (ends[1] - ends[0])

    for_rows = math.exp(
        np.interp(math.log(shape.rows), np.log([1000, 64_000]), np.log(config.steps))
    )
    # More classes need larger networks, but only more rows can bear more steps.
    for_length = (signal * min(shape.rows / config.long_table, 1)) ** 2 * config.steps_for_length
    steps = shape.capped(for_rows + signal * config.steps_for_signal + for_length)
    return NetworkEnsemble(
        is_monotone=shape.is_monotone,
        config=config,
        num_trees=round(by_scale(config.num_trees)),
        depth=round(by_scale(config.depth)),
        width=8 * round(by_scale(config.width) / 8),
        batch_size=clip(16 * round(shape.rows / 24 / 16), config.batch_size),
        steps=steps,
        warm_start_steps=math.ceil(steps * by_scale(config.warm_start_steps)),
        warm_start_rate=config.learning_rate * by_scale(config.warm_start_rate),
    )
