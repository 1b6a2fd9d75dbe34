import keras
import numpy as np
import pytest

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
