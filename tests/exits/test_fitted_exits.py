"""`kb.early_exit(model, data=x)` on models of many kinds."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops
from small_classifiers import Block, Encoder, X, disagreement, mlp, sentences, with_exits

import keras_boostres as kb
from keras_boostres.exits.blocks import find_blocks
from keras_boostres.exits.planning import Costs
from keras_boostres.exits.rows import Batches


@pytest.fixture(scope="module")
def transformer():
    keras.utils.set_random_seed(1)
    tokens, age = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((1,), name="age")
    x = layers.Embedding(12, 4, keras.initializers.RandomNormal(0, 1), mask_zero=True)(tokens)
    pooled = layers.concatenate([layers.GlobalAveragePooling1D()(Encoder()(x)), age])
    model = keras.Model([tokens, age], layers.Dense(3, "softmax")(pooled))
    return model, with_exits(model, sentences(2000, 0), batch_size=250)


def test_rows_stop_early_and_agree_and_the_others_get_the_models_answer(transformer):
    (model, fast), x = transformer, sentences(1000, 1)
    expected, actual, stages = (
        model(x).numpy(),
        fast.predict(x, 100, verbose=0),
        fast.exit_stages(x, 100),
    )
    assert set(stages) == {1, 2, 3}
    assert stages.mean() < 2
    assert np.mean(actual.argmax(1) != expected.argmax(1)) <= 0.02
    np.testing.assert_allclose(actual[stages == 3], expected[stages == 3], atol=1e-5)
    early = np.flatnonzero(stages < 3), actual.argmax(1)[stages < 3]
    assert actual[early].mean() == pytest.approx(expected[early].mean(), abs=0.01)

    few = {name: values[:30] for name, values in x.items()}
    np.testing.assert_allclose(ops.convert_to_numpy(fast(few)), actual[:30], atol=1e-5)
    np.testing.assert_allclose(fast.predict(few, 1, verbose=0), actual[:30], atol=1e-5)


@pytest.mark.backends
def test_a_sequential_model_predicts_in_pooled_batches_and_reloads(tmp_path):
    body = mlp(layers.Identity(), blocks=2)
    model = keras.Sequential([keras.Input((4,)), body, layers.Dense(3, "softmax")])
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    with_exits(model, X[:256], max_disagreement=0.05, batch_size=256).save(tmp_path / "fast.keras")
    fast, x = kb.load(tmp_path / "fast.keras"), X[256:296]
    actual, is_late = fast.predict(x, 8, verbose=0), fast.exit_stages(x, 8) == 2
    assert 0 < is_late.sum() < 20
    np.testing.assert_allclose(actual, ops.convert_to_numpy(fast(x)), atol=1e-4)
    np.testing.assert_allclose(actual[is_late], model.predict_on_batch(x)[is_late], atol=1e-5)


def test_no_answer_depends_on_padding_or_on_the_shapes_of_other_batches(transformer):
    fast, x = transformer[1], sentences(40, 2)
    padded = [x | {"tokens": np.pad(x["tokens"], [(0, 0), ends])} for ends in [(0, 3), (2, 0)]]
    actual = fast.predict(((batch,) for batch in [x, *padded]), verbose=0)
    np.testing.assert_allclose(actual[40:], np.tile(actual[:40], (2, 1)), atol=1e-5)


def test_it_saves_exports_and_truncates(transformer, tmp_path, layouts):
    (model, fast), x = transformer, sentences(64, 3)
    expected, own = fast.predict(x, verbose=0), {"Encoder": Encoder, "Block": Block}
    fast.save(tmp_path / "fast.keras")
    layouts.reset_mock()
    loaded = keras.saving.load_model(tmp_path / "fast.keras", own)
    served = tf.saved_model.load(kb.export(loaded, tmp_path / "1")).signatures["serving_default"]
    answer = served(tokens=tf.constant(x["tokens"]), age=tf.constant(x["age"], "float32"))
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert (loaded.guarantee, layouts.call_count) == (fast.guarantee, 2)  # to load, and to export

    np.testing.assert_allclose(kb.truncate(loaded, 3)(x), model(x), atol=1e-6)
    kb.truncate(loaded, 2).save(tmp_path / "short.keras")
    short = keras.saving.load_model(tmp_path / "short.keras", own)
    kinds = [type(layer) for layer in short.layers]  # two blocks, the next attention, and the exit
    assert [kinds.count(each) for each in (Block, layers.MultiHeadAttention, layers.Dense)] == [
        2,
        1,
        1,
    ]
    stops = fast.exit_stages(x) == 2
    assert np.argmax(short(x), 1)[stops].tolist() == expected.argmax(1)[stops].tolist() != []


def test_names_that_a_user_sets_reach_the_export_and_a_truncated_model(tmp_path):
    model = mlp(layers.Dense(3, "softmax"), blocks=2)
    model.class_names = names = ("a", "b", "c")
    fast = with_exits(model, X[:200], max_disagreement=0.05, batch_size=200)
    assert fast.class_names == kb.truncate(fast, 1).class_names == names
    served = tf.saved_model.load(kb.export(fast, tmp_path / "1")).signatures["serving_default"]
    labels = served(tf.constant(X[:8]))["label"].numpy().astype(str)
    np.testing.assert_array_equal(labels, np.take(names, np.argmax(fast(X[:8]), 1)))


def test_the_report_counts_what_predict_does(transformer, capsys):
    (model, fast), x = transformer, sentences(200, 4)
    report = fast.report(x)
    differs = fast.predict(x, verbose=0).argmax(1) != np.argmax(model(x), 1)
    assert report.disagreement == differs.mean()
    assert [rows for rows, _ in report.exits.values()] == [*np.bincount(fast.exit_stages(x))[1:]]
    own = np.argmax(model(x), 1)
    assert report.classes == {f"{c}": (np.sum(own == c), differs[own == c].sum()) for c in range(3)}
    moves = np.abs(fast.predict(x, verbose=0) - model(x)).max(axis=1)
    np.testing.assert_allclose(report.moves, moves, atol=1e-5)
    assert "with 95% confidence, at most 2.00% change class" in capsys.readouterr().out
    assert "<img" in report._repr_html_()


@pytest.mark.parametrize(
    ("head", "activation", "classes"),
    [
        (lambda: layers.Dense(1, "sigmoid"), None, lambda y: y > 0.5),
        (lambda: layers.Dense(2, "sigmoid"), None, lambda y: y > 0.5),
        (lambda: layers.Dense(1), "sigmoid", lambda y: y > 0),
        (lambda: layers.Dense(2), "sigmoid", lambda y: y > 0),
        (lambda: layers.Dense(3), "softmax", lambda y: y.argmax(1, keepdims=True)),
    ],
)
def test_exits_fit_any_kind_of_head(head, activation, classes):
    model = mlp(head(), blocks=2)
    fast = with_exits(model, X[:1000], batch_size=250, activation=activation)
    actual, expected = fast.predict_on_batch(X[1000:]), model(X[1000:]).numpy()
    assert np.mean(fast.exit_stages(X, 500) == 1) > 0.5
    assert np.mean((classes(actual) != classes(expected)).any(axis=1)) <= 0.02
    assert np.median(np.abs(actual - expected)) < 0.3 * expected.std()


def test_blocks_are_found_or_named():
    def ends(model):
        return [end.split()[-1].split(":")[0] for end in find_blocks(model).ends]

    def unit():
        return keras.Sequential([layers.Dense(4), layers.Dropout(0.1)])

    x = inputs = keras.Input((4,))
    for _ in range(2):  # a branch is no block, however often it repeats
        x = layers.ReLU()(x + kb.layers.NeuralTree(1, 4)(x))
    assert ends(keras.Model(inputs, layers.Dense(2)(x))) == ["ReLU", "ReLU"]
    assert ends(keras.Sequential([inputs, unit(), unit(), layers.Dense(2)])) == ["Dropout"] * 2
    x = inputs
    for _ in range(2):  # as in DenseNet
        x = layers.Dense(4)(x)
        for _ in range(3):
            x = layers.concatenate([x, layers.Dense(2)(x)])
    assert ends(keras.Model(inputs, layers.Dense(2)(x))) == ["Concatenate"] * 2
    dense = [layers.Dense(4, "tanh", name=name) for name in "ab"]
    plain = keras.Sequential([inputs, *dense, layers.Dense(2, "softmax")])
    with pytest.raises(ValueError, match=r"seems to be one.* `blocks=\["):
        with_exits(plain, X)
    assert with_exits(plain, X, blocks=["b", plain.layers[0]], batch_size=500).count_stages() == 2
    with pytest.raises(ValueError, match="must be one layer"):
        with_exits(plain, X, blocks=[layers.Dense(1)])


def test_a_subclassed_model_a_dataset_and_later_training(monkeypatch):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden = [layers.Dense(4, "tanh") for _ in range(2)]
            self.head = layers.Dense(2, "softmax")

        def call(self, x):
            for layer in self.hidden:
                x = x + 0.5 * layer(x)
            return self.head(x)

    model, order = Net(), np.argsort(X[:, 0])
    expected = model(X).numpy()
    # A sample of sorted rows must still be fair.
    monkeypatch.setattr("keras_boostres.exits.sampling.MAX_ROWS", 500)
    fast = with_exits(model, tf.data.Dataset.from_tensor_slices((X[order], order)).batch(50))
    model.set_weights([-weight for weight in model.get_weights()])
    assert fast.guarantee["rows"] == 200
    assert np.mean(fast.exit_stages(X, 500) == 1) > 0.5
    assert np.mean(fast.predict_on_batch(X).argmax(1) != expected.argmax(1)) <= 0.02


def test_it_says_so_when_no_exit_pays(monkeypatch):
    costs = Costs(np.ones(2), np.full(1, 5.0), 1)
    monkeypatch.setattr("keras_boostres.exits.planning.measured_costs", lambda *_: costs)
    model = mlp(layers.Dense(3, "softmax"), blocks=2)
    with pytest.warns(UserWarning, match="No exit .* saves enough time"):
        fast = with_exits(model, X[:500], validation_data=X[500:], batch_size=500)
    np.testing.assert_allclose(fast.predict_on_batch(X), model(X), atol=1e-6)
    assert "no row stops early" in str(fast.report(X[:8], verbose=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X[:120]}, "`data` needs at least 399 rows: 299 to calibrate on"),
        ({"data": X, "validation_data": X[:298]}, "`validation_data` needs at least 299 rows"),
        ({"data": X, "max_disagreement": 0}, "`max_disagreement` must be a number in"),
        ({"data": X, "max_accuracy_loss": 0.01}, "needs labelled rows"),
        ({"data": X, "confidence": 0.9}, "not both"),
        ({"data": X[:, :3]}, r"must have the shape \(None, 4\)"),
        ({"data": X, "precision": "int4"}, "`precision` must be"),
        ({"precision": "int8"}, "need `data`"),
        ({"max_disagreement": 0.01}, "need `data`"),
    ],
)
def test_wrong_arguments_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        kb.early_exit(mlp(layers.Dense(2, "softmax"), blocks=2), **options)


@pytest.mark.parametrize(("units", "loss"), [(1, "mse"), (1, None), (8, None)])
def test_a_regression_a_score_or_an_embedding_is_refused(units, loss):
    model = mlp(layers.Dense(units))
    if loss:
        model.compile(loss=loss)
    with pytest.raises(ValueError, match="Only classes are kept"):
        with_exits(model, X)


def test_it_evaluates_by_the_sources_loss_which_also_says_what_logits_mean():
    model, y = mlp(layers.Dense(3), blocks=2), np.arange(100) % 3
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss={model.output_names[0]: loss}, metrics=["accuracy"])
    fast = with_exits(model, X[:300], batch_size=300)
    logits = fast.predict(X[:100], verbose=0)
    expected = [float(loss(y, logits)), np.mean(logits.argmax(1) == y)]
    assert fast.evaluate(X[:100], y.tolist(), 25, verbose=0) == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("ignore:No exit .* saves enough time")
def test_the_limit_holds_at_any_measured_times(real_clock):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    x = inputs + layers.Dense(4, "tanh")(inputs)
    x = x + 1e-3 * layers.SimpleRNN(4)(layers.RepeatVector(30)(x))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(x))
    fast = with_exits(model, X[:1000], batch_size=500)
    assert disagreement(model, fast, X[1000:]) <= 0.02
    assert fast.guarantee["rows"] == 400
    assert (fast.exit_stages(X, 500) == 1).any() == bool(fast.record.plan.kept)


@pytest.mark.parametrize("form", [list, np.array, pd.Series])
def test_text_is_read_as_a_hub_task_reads_it(form):
    class Task(keras.Sequential):
        preprocessor = "a tokenizer"

        def preprocess_samples(self, x):
            return np.array([[len(text) for text in each] for each in keras.tree.flatten(x)]).T

    def first_batch(data):
        task = Task([keras.Input((1,)), layers.Dense(2)])
        x, y, _ = next(iter(Batches.maybe_labelled(data, task, None)))
        return x.tolist(), y if y is None else list(y)

    texts = form(["a", "bb", "ccc"])
    assert first_batch(texts) == ([[1], [2], [3]], None)
    assert first_batch((texts, [0, 1, 0])) == ([[1], [2], [3]], [0, 1, 0])
    with pytest.raises(ValueError, match="names of classes"):
        first_batch((texts, form(["no", "yes", "no"])))
    assert first_batch((texts, texts)) == ([[1, 1], [2, 2], [3, 3]], None)


def test_a_block_that_merges_its_rows_gets_no_exit():
    x = inputs = keras.Input((2, 2))
    x = ops.reshape(x + layers.Dense(2, "tanh")(x), (-1, 2))
    x = ops.reshape(x + layers.Dense(2, "tanh")(x), (-1, 4))
    model = keras.Model(inputs, layers.Dense(2, "softmax")(x + layers.Dense(4, "tanh")(x)))
    rows = X.reshape(-1, 2, 2)
    fast = with_exits(model, rows[:1000], batch_size=250)
    assert fast.count_stages() == 2
    assert disagreement(model, fast, rows[1000:]) <= 0.02
