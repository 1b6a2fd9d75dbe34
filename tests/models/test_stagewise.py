import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_boostres as kb

X = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
LOSS = "sparse_categorical_crossentropy"
EAGER = keras.backend.backend() != "jax"  # each round would be traced anew, for a few steps


def adanet(**options):
    model = kb.zoo.adanet_dt(3, 2, num_trees=2, depth=2, passes_per_round=1, **options)
    model.compile(keras.optimizers.Adam(0.03), LOSS, run_eagerly=EAGER)
    return model


@pytest.mark.jax
def test_adanet_reports_the_penalised_objective_and_never_lets_it_rise():
    model = adanet()
    losses = model.fit(X, Y, 100, verbose=0).history["loss"]
    assert len(losses) == 3
    assert losses[1] <= losses[0]
    log_loss = -np.log(model.predict(X, 200, verbose=0)[np.arange(200), Y]).mean()
    penalty = (1e-4 * 3**0.5 + 1e-4) * np.abs(model.mixture_weights).sum()
    assert losses[-1] == pytest.approx(log_loss + penalty, 1e-4)


def test_adanet_discards_candidates_that_do_not_pay():
    model = adanet(complexity=10.0)
    model.fit(X, Y, 100, epochs=2, verbose=0)
    assert [w != 0 for w in model.mixture_weights] == [True, False]


def test_adanet_grows_alike_from_arrays_and_from_a_dataset():
    """Arrays carry the kept trees' logits, and a dataset's are computed in every step."""
    from_arrays, from_dataset = adanet(complexity=0), adanet(complexity=0)
    from_dataset.set_weights(from_arrays.get_weights())
    from_arrays.fit(X, Y, 50, shuffle=False, verbose=0)
    from_dataset.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(50), verbose=0)
    assert from_arrays.count_stages() == 2
    np.testing.assert_allclose(from_dataset(X), from_arrays(X), atol=1e-4)


@pytest.mark.parametrize(("max_steps", "candidates"), [(2, 2), (19, 3), (None, 3)])
def test_the_estimators_adanet_gives_each_candidate_its_passes_within_max_steps(
    max_steps, candidates, monkeypatch
):
    steps = []
    monkeypatch.setattr(
        kb.models.AdaNet, "train_pass", lambda self, part, batches, _: steps.append(len(batches))
    )
    monkeypatch.setattr(kb.models.AdaNet, "scores_on", lambda *_: {"loss": 1.0})
    options = {"num_trees": 3, "depth": 1}
    classifier = kb.BoostResClassifier("adanet_dt", model_options=options, max_steps=max_steps)
    classifier.fit(X, Y, eval_set=(X, Y))
    assert steps[:candidates] == [steps[0]] * candidates
    if max_steps:
        assert sum(steps) == max_steps
    else:
        assert steps == [20 * 7] * 3 + [45 * 200 // 32]  # 200 rows are 7 batches of 32


@pytest.mark.jax
def test_boost_resnet_trains_one_block_a_round():
    blocks = [kb.layers.NeuralTree(2, 8) for _ in range(2)]
    model = kb.models.BoostResNet(blocks, 2, stem=keras.layers.Dense(8), passes_per_round=1)
    model.build((None, 3))
    model.compile(keras.optimizers.AdamW(0.03), LOSS, metrics=["accuracy"])
    x, y = np.tile(X, (8, 1)), np.tile(Y, 8)
    for turn in range(2):
        before = [block.get_weights()[0] for block in blocks]
        logs = model.fit(x, y, epochs=1, verbose=0).history
        moved = [(old != b.get_weights()[0]).any() for old, b in zip(before, blocks, strict=True)]
        assert moved == [index == turn for index in range(2)]
    assert logs["accuracy"][0] > 0.75
