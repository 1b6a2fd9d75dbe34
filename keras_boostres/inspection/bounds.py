"""The terms of the paper's two bounds that a trained model lets us compute."""

import math
from typing import Any

import numpy as np

from keras_boostres._checks import check_number
from keras_boostres.inspection.diagnostics import module_norms
from keras_boostres.inspection.rates import learned_rates
from keras_boostres.inspection.scores import Scored, raw_scores
from keras_boostres.layers.residual import shrinkage_additions
from keras_boostres.models import OnlineBoosting
from keras_boostres.stages import count_stages


def regret_bound_terms(model: Any, x: Any, y: Any) -> dict[str, float]:
    """Corollary 2.1, for `OnlineBoosting` or a network with shrinkage, on a stream of T rows.

    Against any f in the span of N modules, the regret is at most
    `(1 - eta / |f|)**N * initial_error + O(|f| * (eta * T + R(T) + sqrt(T)))`. Here f is the
    trained model, and `|f|` the sum of its modules' coefficients, or 1 if that is more.

    The terms cannot be added up to a bound: the constant in the O is unknown, and so is a
    module's own regret R(T). The corollary assumes `1 / N <= eta <= 1`, modules with bounded
    outputs, a convex loss whose gradient has a norm of at most 1, and training by Algorithm 1,
    which only `OnlineBoosting` with `learner_loss="linear"` follows.

    Returns:
        "comparator_norm" is `|f|`; "initial_error" is the total loss of the score 0, less f's;
        "decay_term" is the first summand; "step_term" and "noise_term" are `|f| * eta * T` and
        `|f| * sqrt(T)`. "largest_module_norm" and "largest_gradient_norm" test the assumptions.
    """
    scored = Scored(model, x, y)
    steps = [model] if isinstance(model, OnlineBoosting) else shrinkage_additions(model)
    if len({step.eta for step in steps}) != 1:
        raise ValueError(
            "The regret bound is for OnlineBoosting, or a network of ShrinkageAdd layers with one "
            f"eta. Received: {model!r}."
        )
    eta, theta, rows = steps[0].eta, learned_rates(model)["theta"], len(scored.x)
    # A module's output shrinks at every later addition.
    norm = max(1.0, eta * float(1 + np.abs(np.cumprod(1 - theta[:0:-1])).sum()))
    score = raw_scores(model, scored.x)
    initial_error = float(np.sum(scored.losses(0 * score) - scored.losses(score)))
    gradients = [scored.gradients(each) for each in (0 * score, score)]
    return {
        "comparator_norm": norm,
        "initial_error": initial_error,
        "decay_term": (1 - eta / norm) ** len(theta) * initial_error,
        "step_term": norm * eta * rows,
        "noise_term": norm * math.sqrt(rows),
        "largest_module_norm": float(module_norms(model, x).max()),
        "largest_gradient_norm": float(np.linalg.norm(gradients, axis=-1).max()),
    }


def margin_bound_terms(
    model: Any, x: Any, y: Any, *, margin: float = 0.5, delta: float = 0.05
) -> dict[str, float]:
    """Corollary 2.2, for a classifier of l stages and the m rows that it was trained on.

    With probability `1 - delta`, the error on new rows is at most the sum of the three terms
    returned and a fourth, `4 / margin * sum(|w_k| * Rademacher complexity of stage k)`. That one
    cannot be computed from a trained model and is usually the largest, so the three are no bound.

    The corollary assumes independent rows, two classes, weights of bounded norm, and 1-Lipschitz
    activations. A row's margin here is its own class's probability less the best other one's.

    Returns:
        "margin_error" is the fraction of rows whose margin is at most `margin`; "depth_term" is
        `2 / margin * sqrt(log(l) / m)`; "confidence_term" is the corollary's C.
    """
    check_number("margin", margin, 0, 1)
    check_number("delta", delta, 0, 1)
    scored = Scored(model, x, y)
    if not scored.objective.num_classes:
        raise ValueError(f"The margin bound is for classifiers. Received: {model!r}.")
    probabilities = scored.predictions(raw_scores(scored.model, scored.x))
    is_own = scored.y == np.arange(probabilities.shape[1])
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
