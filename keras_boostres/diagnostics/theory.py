"""Whether a model's stages behave as the theory of boosting assumes, and its bounds' terms."""

import math
from typing import Any, cast

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_integer, check_number
from keras_boostres.adapters import Estimator, adapter_of
from keras_boostres.diagnostics.losses import LabelledRows, StagedScores, raw_scores
from keras_boostres.graphs import residuals
from keras_boostres.layers.residual import shrinkage_additions
from keras_boostres.models import OnlineBoosting
from keras_boostres.models.growing_model import GrowingModel
from keras_boostres.stages import as_staged, count_stages


def learned_rates(model: keras.Model | Estimator) -> dict[str, np.ndarray]:
    """Return the one number that each stage learns about itself, such as its shrinkage.

    Args:
        model: A boosted Keras model, or a fitted estimator.

    Returns:
        A value for each stage, under the name "theta", "boost rate" or AdaNet's "mixture weight".
        An estimator has an entry for each network. Models that learn no such number, such as plain
        ResNets and imported trees, give an empty dictionary.

    Example:
        >>> kb.inspection.learned_rates(kb.zoo.resnet_dt(4, 2, num_trees=2))
        {'theta': array([0., 0.], dtype=float32)}
    """
    rates = as_staged(adapter_of(model).model).stage_rates()
    if len(rates) == 1:
        return dict(rates)
    return {f"{name}, network {number}": values for number, (name, values) in enumerate(rates, 1)}


def module_edges(model: keras.Model | Estimator, x: Any, y: Any) -> np.ndarray:
    """Return each stage's edge as a weak learner, from -1 to 1. Boosting needs it above 0.

    The edge is the cosine, over all rows, between the stage's step in the score and the negative
    gradient of the loss before it. The first step starts from the best constant.

    Args:
        model: A boosted Keras model, or a fitted estimator.
        x: The model's inputs.
        y: Their labels.

    Example:
        >>> model = kb.zoo.resnet_dt_shared(4, 3, num_trees=2)
        >>> kb.inspection.module_edges(model, np.eye(4), [0, 1, 2, 0]).shape
        (2,)
    """
    return edges_on(LabelledRows(model, x, y))


def edges_on(rows: LabelledRows) -> np.ndarray:
    """Do what `module_edges` does, on rows that may already know their scores."""
    constant = rows.constant()
    if rows.objective.num_classes and constant.shape[1] > 1:
        constant -= constant.mean(axis=1, keepdims=True)
    scores = np.concatenate([constant[None], rows.scores()])
    steps = np.diff(scores, axis=0).reshape(len(scores) - 1, -1)
    descents = np.stack([-rows.gradients(score).ravel() for score in scores[:-1]])
    lengths = np.linalg.norm(steps, axis=1) * np.linalg.norm(descents, axis=1)
    return np.sum(steps * descents, axis=1) / np.where(lengths > 0, lengths, 1)


def module_norms(model: keras.Model | Estimator, x: Any) -> np.ndarray:
    """Return the `(stages, rows)` norms of the modules' outputs, which `max_norm` bounds.

    A module is a residual branch or an `OnlineBoosting` learner. In other models, its output is
    taken to be its step in the score, and the first includes the constant.

    Args:
        model: A boosted Keras model, or a fitted estimator.
        x: The model's inputs.

    Example:
        >>> kb.inspection.module_norms(kb.zoo.resnet_dt(4, 3, num_trees=2), np.eye(4)).shape
        (2, 4)
    """
    return norms_on(StagedScores(model, x))


def norms_on(rows: StagedScores) -> np.ndarray:
    """Do what `module_norms` does, on rows that may already know their scores."""
    model = rows.model
    if isinstance(model, OnlineBoosting):
        return in_chunks(lambda x: _norms(model.learner_outputs(x)), rows.x).T
    if isinstance(model, keras.Function):
        symbolic, branches = residuals.residual_branches(cast(keras.Model, model))
        if len(branches) == count_stages(model):
            tapped = keras.Model(symbolic, branches)
            return in_chunks(lambda x: _norms(tapped(x, training=False)), rows.x).T
    return np.linalg.norm(np.diff(rows.scores(), axis=0, prepend=0), axis=-1)


def regret_curve(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    batch_size: int = 32,
    comparator: keras.Model | None = None,
) -> np.ndarray:
    """Train a model online, and return its regret after each row.

    Each batch is predicted before the model learns from it. The regret is the loss so far, less
    that of one fixed model chosen in hindsight. The learner succeeds if its regret grows more
    slowly than the number of rows.

    Args:
        model: A compiled model that trains batch by batch, such as `OnlineBoosting`.
        x: The inputs of the stream, in order.
        y: Their labels.
        batch_size: How many rows each training step takes.
        comparator: The fixed model, with the same outputs. It defaults to `model` after the run.

    Example:
        ```py
        model = kb.models.OnlineBoosting([keras.layers.Dense(1) for _ in range(3)], "binary")
        model.compile("sgd")
        regret = kb.inspection.regret_curve(model, x, y)
        ```
    """
    check_integer("batch_size", batch_size)
    if not getattr(model, "compiled", False) or isinstance(model, GrowingModel):
        raise ValueError(
            "`model` must be a compiled Keras model that trains batch by batch, and not in rounds. "
            f"Received: {model!r}."
        )
    labelled, online_scores = LabelledRows(model, x, y), []
    for start in range(0, len(labelled.x), batch_size):
        rows = slice(start, start + batch_size)
        online_scores.append(raw_scores(model, labelled.x[rows]))
        model.train_on_batch(labelled.x[rows], labelled.y[rows])
    best = LabelledRows(comparator or model, x, y)
    hindsight = best.losses(raw_scores(best.model, best.x))
    return np.cumsum(labelled.losses(np.concatenate(online_scores)) - hindsight)


def _norms(outputs: Any) -> Any:
    rows = [ops.reshape(ops.cast(o, "float32"), (len(o), -1)) for o in keras.tree.flatten(outputs)]
    return ops.stack([ops.norm(each, axis=1) for each in rows], axis=1)


def regret_bound_terms(model: keras.Model | Estimator, x: Any, y: Any) -> dict[str, float]:
    """Return the terms of the paper's regret bound (Corollary 2.1) that can be computed.

    Against any f in the span of N modules, the regret on a stream of T rows is at most
    `(1 - eta / |f|)**N * initial_error + O(|f| * (eta * T + R(T) + sqrt(T)))`. Here f is the
    trained model, and `|f|` the sum of its modules' coefficients, or 1 if that is more.

    The terms cannot be added up to a bound: the constant in the O is unknown, and so is a
    module's own regret R(T). The corollary assumes `1 / N <= eta <= 1`, modules with bounded
    outputs, a convex loss whose gradient has a norm of at most 1, and training by Algorithm 1,
    which only `OnlineBoosting` with `learner_loss="linear"` follows.

    Args:
        model: An `OnlineBoosting`, or a network whose `ShrinkageAdd` layers have one eta.
        x: The inputs of the stream that it was trained on.
        y: Their labels.

    Returns:
        "comparator_norm" is `|f|`; "initial_error" is the total loss of the score 0, less f's;
        "decay_term" is the first summand; "step_term" and "noise_term" are `|f| * eta * T` and
        `|f| * sqrt(T)`. "largest_module_norm" and "largest_gradient_norm" test the assumptions.

    Example:
        ```py
        kb.inspection.regret_bound_terms(model, x, y)["decay_term"]
        ```

    Reference:
        Siu, "Residual Networks Behave Like Boosting Algorithms" (2019).
    """
    labelled = LabelledRows(model, x, y)
    steps = [model] if isinstance(model, OnlineBoosting) else shrinkage_additions(labelled.model)
    if len({step.eta for step in steps}) != 1:
        raise ValueError(
            "The regret bound is for OnlineBoosting, or a network of ShrinkageAdd layers with one "
            f"eta. Received: {model!r}."
        )
    eta, theta, rows = steps[0].eta, learned_rates(model)["theta"], len(labelled.x)
    # A module's output shrinks at every later addition.
    norm = max(1.0, eta * float(1 + np.abs(np.cumprod(1 - theta[:0:-1])).sum()))
    score = raw_scores(labelled.model, labelled.x)
    initial_error = float(np.sum(labelled.losses(0 * score) - labelled.losses(score)))
    gradients = [labelled.gradients(each) for each in (0 * score, score)]
    return {
        "comparator_norm": norm,
        "initial_error": initial_error,
        "decay_term": (1 - eta / norm) ** len(theta) * initial_error,
        "step_term": norm * eta * rows,
        "noise_term": norm * math.sqrt(rows),
        "largest_module_norm": float(norms_on(labelled).max()),
        "largest_gradient_norm": float(np.linalg.norm(gradients, axis=-1).max()),
    }


def margin_bound_terms(
    model: keras.Model | Estimator, x: Any, y: Any, *, margin: float = 0.5, delta: float = 0.05
) -> dict[str, float]:
    """Return the terms of the paper's margin bound (Corollary 2.2) that can be computed.

    Take a classifier of l stages that was trained on m rows. With probability `1 - delta`, its
    error on new rows is at most the sum of the three terms returned and a fourth,
    `4 / margin * sum(|w_k| * Rademacher complexity of stage k)`. That one cannot be computed from
    a trained model and is usually the largest, so the three alone are no bound.

    The corollary assumes independent rows, two classes, weights of bounded norm, and 1-Lipschitz
    activations. A row's margin here is its own class's probability less the best other one's.

    Args:
        model: A boosted classifier.
        x: The inputs that it was trained on.
        y: Their labels.
        margin: The margin, between 0 and 1, that a row must exceed to count as right.
        delta: The probability with which the bound may fail.

    Returns:
        "margin_error" is the fraction of rows whose margin is at most `margin`; "depth_term" is
        `2 / margin * sqrt(log(l) / m)`; "confidence_term" is the corollary's C.

    Example:
        ```py
        kb.inspection.margin_bound_terms(model, x_train, y_train, margin=0.2)["margin_error"]
        ```

    Reference:
        Siu, "Residual Networks Behave Like Boosting Algorithms" (2019).
    """
    check_number("margin", margin, 0, 1)
    check_number("delta", delta, 0, 1)
    labelled = LabelledRows(model, x, y)
    if not labelled.objective.num_classes:
        raise ValueError(f"The margin bound is for classifiers. Received: {model!r}.")
    probabilities = labelled.predictions(raw_scores(labelled.model, labelled.x))
    is_own = labelled.y == np.arange(probabilities.shape[1])
    margins = probabilities[is_own] - np.where(is_own, 0, probabilities).max(axis=1)

    rows = len(margins)
    depth = math.log(count_stages(model)) / rows
    # With one stage, or too few rows for the logarithm to be positive, this factor drops out.
    factor = max(math.ceil(4 / margin**2 * math.log(margin**2 / depth)), 0) if depth else 0
    return {
        "margin_error": float(np.mean(margins <= margin)),
        "depth_term": 2 / margin * math.sqrt(depth),
        "confidence_term": math.sqrt(factor * depth + math.log(2 / delta) / (2 * rows)),
    }
