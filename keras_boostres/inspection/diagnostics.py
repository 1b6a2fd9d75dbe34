"""Whether a model's modules behave as the theory of boosting assumes."""

from typing import Any, cast

import keras
import numpy as np
from keras import ops

from keras_boostres import _subjects as subjects
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_integer
from keras_boostres.graphs import residuals
from keras_boostres.inspection.scores import Scored, raw_scores
from keras_boostres.models import OnlineBoosting
from keras_boostres.stages import count_stages, truncate


def module_edges(model: Any, x: Any, y: Any) -> np.ndarray:
    """Each stage's edge as a weak learner, from -1 to 1. Boosting needs it above 0.

    The edge is the cosine, over all rows, between the stage's step in the score and the negative
    gradient of the loss before it. The first step starts from the best constant.
    """
    scored = Scored(model, x, y)
    constant = scored.constant()
    if scored.objective.num_classes and constant.shape[1] > 1:
        constant -= constant.mean(axis=1, keepdims=True)
    scores = np.concatenate([constant[None], scored.scores()])
    steps = np.diff(scores, axis=0).reshape(len(scores) - 1, -1)
    wanted = np.stack([-scored.gradients(score).ravel() for score in scores[:-1]])
    lengths = np.linalg.norm(steps, axis=1) * np.linalg.norm(wanted, axis=1)
    return np.sum(steps * wanted, axis=1) / np.where(lengths > 0, lengths, 1)


def module_norms(model: Any, x: Any) -> np.ndarray:
    """`(stages, rows)`: the Euclidean norm of each module's output, which `max_norm` bounds.

    A module is a residual branch or an `OnlineBoosting` learner. In other models, its output is
    taken to be its step in the score, and the first includes the constant.
    """
    x, model = subjects.inputs(model, x), subjects.keras_model(model)
    stages = count_stages(model)
    if isinstance(model, OnlineBoosting):
        return in_chunks(lambda rows: _norms(model.learner_outputs(rows)), x).T
    if isinstance(model, keras.Function):
        symbolic, branches = residuals.residual_branches(cast(keras.Model, model))
        if len(branches) == stages:
            tapped = keras.Model(symbolic, branches)
            return in_chunks(lambda rows: _norms(tapped(rows, training=False)), x).T
    scores = [raw_scores(truncate(model, stage), x) for stage in range(1, stages + 1)]
    return np.linalg.norm(np.diff(scores, axis=0, prepend=0), axis=-1)


def regret_curve(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    batch_size: int = 32,
    comparator: keras.Model | None = None,
) -> np.ndarray:
    """Train online, predicting each batch before learning from it; return the regret by row.

    Regret is the loss so far, less that of one fixed model chosen in hindsight. The learner
    succeeds if it grows more slowly than the number of rows.

    Args:
        model: A compiled model that trains batch by batch, such as `OnlineBoosting`.
        x, y: The stream, in order.
        batch_size: Rows a step.
        comparator: The fixed model, with the same outputs. Defaults to `model` after the run.
    """
    check_integer("batch_size", batch_size)
    if not getattr(model, "compiled", False) or hasattr(model, "rounds"):
        raise ValueError(
            "`model` must be a compiled Keras model that trains batch by batch, and not in rounds. "
            f"Received: {model!r}."
        )
    scored, foreseen = Scored(model, x, y), []
    for start in range(0, len(scored.x), batch_size):
        rows = slice(start, start + batch_size)
        foreseen.append(raw_scores(model, scored.x[rows]))
        model.train_on_batch(scored.x[rows], scored.y[rows])
    best = Scored(comparator or model, x, y)
    hindsight = best.losses(raw_scores(best.model, best.x))
    return np.cumsum(scored.losses(np.concatenate(foreseen)) - hindsight)


def _norms(outputs: Any) -> Any:
    rows = [ops.reshape(ops.cast(o, "float32"), (len(o), -1)) for o in keras.tree.flatten(outputs)]
    return ops.stack([ops.norm(each, axis=1) for each in rows], axis=1)
