import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from sklearn.metrics import log_loss

import keras_boostres as kb
from keras_boostres.data import passes

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(257, 3)) * [1, 100, 0.01] + [0, 5000, 0]).astype("float32")
SIGNAL = X[:, 0] * (X[:, 1] - 5000) / 100
Y = (SIGNAL > 0).astype("float32")
# A few steps are over before a trace would be. JAX compiles each eager op, so it always traces.
EAGER = keras.backend.backend() != "jax"


def grownet(objective="binary", optimizer=None, metrics=None, eager=EAGER, **options):
    keras.utils.set_random_seed(1)
    model = kb.zoo.grownet(3, objective, **{"num_stages": 5, "hidden_units": 8, **options})
    model.compile(optimizer, metrics=metrics, run_eagerly=eager, steps_per_execution=1)
    return model


def fit(model, x=X, y=Y, **options):
    """An eager model takes one step in each pass, unless the test says otherwise."""
    batch_size = 512 if model.run_eagerly else None
    return model.fit(x, y, verbose=0, **{"batch_size": batch_size} | options).history


def assert_same_weights(a, b):
    for left, right in zip(a.get_weights(), b.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def changed_stages(model, train):
    before = model.chain.get_weights()
    train()
    pairs = zip(before, model.chain.get_weights(), strict=True)
    return {int(stage) for old, new in pairs for stage in np.nonzero(old != new)[0]}


@pytest.mark.parametrize(
    ("objective", "y", "options"),
    [
        ("squared_error", np.c_[SIGNAL * 1e5 + 1e6, X[:, 0]], {"num_outputs": 2}),
        slow("multiclass", np.digitize(SIGNAL, [-0.3, 0.3]), {"num_classes": 3}),
        slow(
            kb.objectives.Quantile(0.9), SIGNAL, {"second_order": False, "feature_passing": False}
        ),
        slow(
            "binary",
            Y,
            {"learner": kb.layers.NeuralTree(3, 8, temperature=0.3, feature_fraction=0.9)},
        ),
    ],
    ids=["raw targets", "multiclass", "ablated", "trees"],
)
def test_learns_an_interaction(objective, y, options):
    losses = fit(grownet(objective, eager=False, **options), y=y, epochs=6)["loss"]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.jax
def test_the_defaults_learn_and_no_size_or_refit_needs_a_new_trace():
    traces = []

    class Counting(kb.objectives.Binary):
        def gradient(self, y, score):
            traces.append(score.shape)
            return super().gradient(y, score)

    model = kb.zoo.grownet(3, Counting(), hidden_units=8)
    model.compile()
    steps = []
    count_steps = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: steps.append(i))
    (first,) = fit(model, epochs=1, callbacks=[count_steps])["loss"]  # the last batch has one row
    assert steps[-1] + 1 == 2 * 17  # in calls of 32 steps on TensorFlow
    count = len(traces)
    assert fit(model, epochs=5)["loss"][-1] < 0.6 * first
    model.stages.assign(39)
    assert np.isfinite(fit(model, epochs=2)["loss"]).all()
    assert (len(traces), model.count_stages()) == (count, 40)


@pytest.mark.parametrize("second_order", [pytest.param(True, marks=pytest.mark.jax), False])
def test_a_stage_converges_to_the_weighted_newton_step(second_order):
    """With constant features a learner is its bias, so the optimum has a closed form."""
    curvature = expit(1) * expit(-1) if second_order else 1
    options = {"correct_every": None, "second_order": second_order, "anneal": False}
    model = grownet("binary", keras.optimizers.SGD(0.8 / curvature), **options)
    x, weights = np.zeros_like(X), RNG.uniform(0.5, 1.5, 257)
    fit(model, x, sample_weight=weights, epochs=1, batch_size=257)
    assert expit(model.baseline.numpy()[0]) == pytest.approx(np.average(Y, weights=weights), 1e-5)

    model.baseline.assign([1.0])
    stream = tf.data.Dataset.from_tensors((x, Y, weights)).repeat()
    fit(model, stream, None, steps_per_epoch=5, epochs=1)
    step = -np.average(expit(1) - Y, weights=weights) / curvature
    assert float(model(x[:1])[0, 1]) == pytest.approx(expit(1 + step), 1e-3)


def test_the_corrective_step_descends_the_loss_as_finite_differences_do():
    model = grownet("binary", keras.optimizers.SGD(1.0), num_stages=3, anneal=False)
    model.chain.output_kernels.assign(RNG.normal(0, 0.3, (3, 8, 1)))
    model.scaler.adapt(X)
    model.stages.assign(2)

    def loss(rates):
        model.chain.boost_rates.assign(rates)
        return log_loss(Y, model(X)[:, 1])

    slopes = [(loss(1 + step) - loss(1 - step)) / 0.02 for step in 0.01 * np.eye(3)]
    model.chain.boost_rates.assign(np.ones(3))
    model.train_on_batch(X, Y)
    assert np.abs(slopes[:2]).min() > 0.01
    np.testing.assert_allclose(1 - model.chain.boost_rates.numpy(), slopes, atol=1e-3)


@pytest.mark.jax
def test_only_the_right_stages_move_under_adamw():
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    model = grownet("binary", optimizer, correct_every=3, learner=keras.Sequential(layers))
    moved = [changed_stages(model, lambda: fit(model, epochs=1)) for _ in range(4)]
    assert moved == [{0}, {1}, {0, 1, 2}, {3}]
    assert (model.chain.boost_rates.numpy() != 1).tolist() == [True] * 3 + [False] * 2


def test_fixed_rates_stay_fixed():
    model = grownet(train_rates=False, boost_rate=0.5)
    fit(model, epochs=1)
    assert (model.chain.boost_rates.numpy() == 0.5).all()


@pytest.mark.slow
def test_growth_continues_in_a_new_process(python, tmp_path):
    unbroken, broken = grownet(), grownet()
    fit(unbroken)
    fit(broken, epochs=3)
    broken.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=X, y=Y, before=broken.predict(X, verbose=0))
    python(
        "-c",
        "import keras, keras_boostres, numpy as np\n"
        "model, data = keras.saving.load_model('model.keras'), np.load('data.npz')\n"
        "np.testing.assert_allclose(model.predict(data['x']), data['before'], atol=1e-6)\n"
        "assert len(model.fit(data['x'], data['y'], 512).epoch) == 2\n"
        "model.save('model.keras')",
    )
    assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), unbroken)


def test_backup_and_restore_resumes_at_the_interrupted_round(tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path)

    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    unbroken, broken, resumed = (grownet(num_stages=2) for _ in range(3))
    fit(unbroken, batch_size=200)
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, batch_size=200, callbacks=[backup(), crash])
    assert len(fit(resumed, batch_size=200, callbacks=[backup()])["loss"]) == 1
    assert_same_weights(resumed, unbroken)


def test_a_checkpoint_from_the_middle_of_a_stage_pass_corrects_under_train_on_batch(tmp_path):
    model, loaded = grownet(correct_every=None), grownet()
    fit(model, epochs=1)
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.save_weights(tmp_path / "mid.weights.h5")
    )
    fit(model, epochs=1, callbacks=[save])
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(tmp_path / "mid.weights.h5")
    assert changed_stages(loaded, lambda: loaded.train_on_batch(X, Y)) == {0, 1}


def test_early_stopping_restores_the_number_of_stages(tmp_path):
    model = grownet(num_stages=9, metrics=["accuracy"])
    callbacks = [
        keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    losses = fit(model, validation_data=(X, 1 - Y), callbacks=callbacks)["val_loss"]
    assert model.stages.numpy() == np.argmin(losses) + 1 == len(losses) - 1
    assert model.evaluate(X, 1 - Y, 512, verbose=0)[0] == pytest.approx(min(losses), 1e-5)
    assert_same_weights(keras.saving.load_model(tmp_path / "best.keras"), model)


def test_stream_of_unknown_length_with_missing_values():
    holes = np.where(RNG.random(X.shape) < 0.02, np.nan, X)
    stream = tf.data.Dataset.from_tensor_slices((holes, Y)).filter(lambda x, y: True).batch(100)
    model = grownet()
    losses = fit(model, stream, None, validation_data=stream, epochs=2)["val_loss"]
    assert losses[1] < losses[0]
    assert model.pass_length.numpy() == 3
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit(model, stream.repeat(), None)


def test_a_sorted_stream_is_scaled_by_all_its_rows(monkeypatch):
    monkeypatch.setattr(passes, "SAMPLE_ROWS", 1000)
    x = np.linspace([0, 0, 5], [0, 1, 9], 9000, dtype="float32") ** 3
    model = grownet("squared_error")
    monkeypatch.setattr(model, "train_pass", lambda *_: {"loss": 0.0})
    fit(model, tf.data.Dataset.from_tensor_slices((x, x[:, 2])).batch(300), None, epochs=1)
    np.testing.assert_allclose(model.scaler.center.numpy(), x.mean(axis=0), 0.1)
    np.testing.assert_allclose(model.baseline.numpy(), x[:, 2].mean(), 0.05)
    np.testing.assert_allclose(model.score_scale.numpy(), x[:, 2].std(), 0.05)


def test_a_learner_that_cannot_be_compiled_keeps_the_model_from_xla():
    class Uncompilable(keras.layers.Dense):
        def build(self, shape):
            super().build(shape)
            self.supports_jit = False

    model = grownet(learner=Uncompilable(8), num_stages=1)
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    assert not model.jit_compile


def test_rows_of_weight_zero_change_nothing():
    plain, padded = grownet(), grownet()
    fit(plain, epochs=2, batch_size=1000)
    x, y = np.r_[X, X[:50] * 9], np.r_[Y, np.ones(50)]
    fit(padded, x, y, sample_weight=np.arange(307) < 257, epochs=2, batch_size=1000)
    np.testing.assert_allclose(padded(X), plain(X), atol=1e-3)


@pytest.mark.parametrize(
    "objective", [pytest.param("lambdarank", marks=pytest.mark.jax), slow("i_divergence")]
)
def test_ranks_scattered_queries(objective):
    qid = np.r_[0, 1, 2, 1, 2, 1, 2, RNG.permutation(250) // 10 + 3]
    grades = np.digitize(X[:, 0], [0, 0.5]) * (qid != 1)
    batches = kb.data.query_batches(X, grades, qid, batch_size=32, shuffle=True)
    model = grownet(objective, metrics=[kb.metrics.NDCG(5)])
    logs = fit(model, batches, None, validation_data=batches, epochs=2)
    assert logs["val_ndcg_5"][-1] > 0.85  # a random order gives about 0.5
    np.testing.assert_allclose(model(X[None])[0], model(X)[:, 0], atol=1e-5)
    with pytest.raises(ValueError, match=r"`predict` on the \(documents, features\) matrix"):
        model.predict(batches)


def test_divergence_is_named_and_the_last_good_weights_remain():
    model = grownet("squared_error", keras.optimizers.SGD(0.01))
    fit(model, y=SIGNAL, epochs=1)
    good = model(X)
    model.optimizer.learning_rate = 1e20
    with pytest.raises(FloatingPointError, match="diverged in round 2"):
        fit(model, y=SIGNAL)
    np.testing.assert_array_equal(model(X), good)


def test_wrong_input_names_its_cause():
    for call, message in [
        (lambda: fit(grownet(), y=2 * Y - 1), "from 0 to 1"),
        (lambda: fit(grownet(), x=X[:, :2]), "takes 3 features"),
        (lambda: fit(grownet("lambdarank")), "query_batches"),
        (lambda: grownet("multiclass"), "num_classes"),
        (lambda: grownet().compile("adam", "mse"), "its `objective`"),
        (lambda: grownet(learner=keras.layers.Dense(2)), "hidden_units=8"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
