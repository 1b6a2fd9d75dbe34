import json
import shutil
from importlib import metadata

import boostres_recipes
import keras
import numpy as np
import pytest
from PIL import Image

import keras_boostres as kb
from keras_boostres.experiments.labelling import label_images, unlabelled_batches
from keras_boostres.experiments.training import Checkpoint, WeightAverage, make_optimizer
from keras_boostres.layers.image_input import image_record


def one_convolution(input_shape, num_classes, **unused_options):
    parts = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(momentum=0.5)]
    head = [keras.layers.Flatten(), keras.layers.Dense(num_classes, "softmax")]
    return keras.Sequential([keras.Input(input_shape), *parts, *head])


@pytest.fixture(autouse=True)
def small_model_in_the_zoo(monkeypatch):
    monkeypatch.setitem(kb.zoo.registry._builders, "one_convolution", one_convolution)


def tiny(**training):
    defaults = {"epochs": 2, "batch_size": 256, "average_epochs": 2, "label_smoothing": 0.1}
    tables = {
        "model": {"name": "one_convolution"},
        "data": {"mixup": 0.1, "shift": 0, "validation_fraction": 0},
    }
    return kb.experiments.read_recipe("digits", training=defaults | training, **tables)


@pytest.mark.parametrize("name", boostres_recipes.paths())
def test_shipped_recipes_name_a_model_and_never_flip_digits(name):
    recipe = kb.experiments.read_recipe(name)
    assert recipe.model["name"] in kb.zoo.list_models()
    assert recipe.data.flip == name.startswith(("cifar10", "finetune"))


@pytest.mark.parametrize(("images", "epochs"), [(3, 20), (95, 12), (100, 10), (5000, 2)])
def test_a_small_set_gets_the_epochs_that_make_up_min_steps(images, epochs):
    training = tiny(epochs=2, min_steps=100, batch_size=10, drop_remainder=True).training
    assert training.lengthened_for(images).epochs == epochs


def test_epochs_that_a_user_gives_are_not_lengthened():
    shipped = kb.experiments.read_recipe("finetune").training
    assert shipped.lengthened_for(100).epochs > shipped.epochs
    given = kb.experiments.read_recipe("finetune", training={"epochs": 1}).training
    assert given.lengthened_for(100).epochs == 1


def test_paper_schedule():
    optimizer = make_optimizer(kb.experiments.read_recipe("cifar10_paper").training, 10)
    for step, rate in {799: 1e-3, 800: 1e-4, 1200: 1e-5, 1600: 1e-6, 1800: 5e-7}.items():
        optimizer.iterations.assign(step)
        assert float(optimizer.learning_rate) == pytest.approx(rate)


def stepped(optimizer, start, gradient, **training):
    recipe = tiny(optimizer=optimizer, schedule="paper", learning_rate=0.5, **training)
    variable = keras.Variable(start, dtype="float32")
    make_optimizer(recipe.training, 10).apply([keras.ops.array(gradient, "float32")], [variable])
    return variable.numpy()


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 4, 16)])
def test_muon_steps_along_the_polar_factor_of_a_kernels_filters(shape):
    gradient = np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 30, shape[-1])
    left, _, right = np.linalg.svd(gradient.reshape(-1, shape[-1]), full_matrices=False)
    step = -stepped("muon", np.zeros(shape), gradient).reshape(-1, shape[-1])
    unit = 0.5 * 0.2 * max(step.shape) ** 0.5
    spectrum = left.T @ step @ right.T / unit
    np.testing.assert_allclose(spectrum, np.diag(np.diag(spectrum)), atol=1e-3)
    np.testing.assert_allclose(np.diag(spectrum), 0.95, atol=0.3)  # five iterations leave this band


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_weight_decay_shrinks_by_the_rate_and_muon_spares_all_but_kernels(optimizer):
    kernel, scale = (
        stepped(optimizer, np.ones(shape), np.zeros(shape), weight_decay=0.2)
        for shape in [(1, 1, 2, 2), (2,)]
    )
    np.testing.assert_allclose(kernel, 0.9, rtol=1e-6)
    np.testing.assert_allclose(scale, 1 if optimizer == "muon" else 0.9, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nepoch = 3", "key 'epoch'. Did you mean 'epochs'"),
        ("[trainng]", "Did you mean 'training'"),
        ("[training]\nepochs = '3'", "integer.*'3'"),
        ("[training]\nweight_decay = -1", "weight_decay"),
        ("[data\n", "not TOML"),
    ],
)
def test_wrong_recipes_name_the_cause(text, message, tmp_path):
    (tmp_path / "own.toml").write_text(f"[model]\nname = 'resnet20'\n{text}")
    with pytest.raises(ValueError, match=message):
        kb.experiments.read_recipe(tmp_path / "own.toml")


def test_interrupted_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    recipe = tiny(optimizer="adam", learning_rate=0.02, weight_decay=0.1)
    installed = metadata.distribution  # tensorflow-tpu installs the module under its own name
    monkeypatch.setattr(metadata, "distribution", lambda n: installed(n.replace("tensorflow", "_")))
    unbroken = kb.experiments.run_recipe(recipe, tmp_path / "a", verbose=0)
    assert unbroken["accuracy"]["test"] > 0.3
    assert json.loads((tmp_path / "a" / "result.json").read_text()) == unbroken

    def save_and_stop(self, history, save=Checkpoint.save):
        save(self, history)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            kb.experiments.run_recipe(recipe, tmp_path / "b", verbose=0)
    with pytest.raises(ValueError, match="other settings"):
        kb.experiments.run_recipe(tiny(epochs=3), tmp_path / "b", verbose=0)
    kb.experiments.run_recipe(recipe, tmp_path / "b", verbose=0)
    a, b = (keras.saving.load_model(tmp_path / run / "model.keras") for run in "ab")
    for left, right in zip(a.get_weights(), b.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)


def test_finetuning_carries_its_classes_and_resumes_only_on_the_same_photographs(tmp_path, capsys):
    for name, colour in {"night": (0, 0, 60), "snow": (250, 250, 250)}.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (9 + number, 12), colour).save(
                tmp_path / f"photos/{name}/{number}.jpg"
            )

    def run(source="photos"):
        model = {"name": "resnet", "depth": 8, "weights": None, "frozen_stacks": 3}
        data = {"source": tmp_path / source, "size": (8, 8), "crop_size": (6, 6)}
        training = {"epochs": 1, "min_steps": 2, "learning_rate": 1e-9}  # only the probe learns
        recipe = kb.experiments.read_recipe("finetune", model=model, data=data, training=training)
        return kb.experiments.run_recipe(recipe, tmp_path / "run")

    result, perfect = run(), {"images": 1, "accuracy": 1.0}
    assert result["accuracy_by_class"] == {"validation": {"night": perfect, "snow": perfect}}
    assert len(result["history"]) == 2
    assert capsys.readouterr().out.count("\n") == 4  # a title and a line an epoch, with no bar
    model = kb.load(tmp_path / "run/model.keras")
    assert (model.input_shape, image_record(model).crop) == ((None, 8, 8, 3), 1.0)
    (table,) = label_images(model, [tmp_path / "photos"], model.class_names)
    assert table["label"].tolist() == ["night"] * 4 + ["snow"] * 4
    shutil.copytree(tmp_path / "photos/snow", tmp_path / "photos/snow/copies")
    assert [len(batch) for batch in unlabelled_batches(model, tmp_path / "photos", 5)] == [5, 3]

    shutil.rmtree(tmp_path / "photos/snow/copies")
    (tmp_path / "photos/snow").rename(tmp_path / "photos/white")
    with pytest.raises(ValueError, match="run holds a run on other images, labels or class names"):
        run()


def test_several_labels_or_numbers_are_not_taken_for_one_class(tmp_path):
    model = keras.Sequential([keras.Input((1, 1, 3)), keras.layers.Flatten()])
    Image.new("RGB", (1, 1), (0, 1, 2)).save(tmp_path / "a.png")
    (numbers,) = label_images(model, [tmp_path], None)
    assert list(numbers) == ["file", "prediction_0", "prediction_1", "prediction_2"]
    (labels,) = label_images(model, [tmp_path], list("rgb"), "sigmoid")
    probabilities = [labels[f"probability_{name}"][0] for name in "rgb"]
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp([0, -1, -2])), 1e-6)


def test_a_digest_changes_with_any_image_label_or_name():
    pixels, other = np.zeros((2, 1, 1)), np.ones((2, 1, 1))
    sets = [(pixels, [0, 1]), (other, [0, 1]), (pixels, [1, 0]), (pixels, [0, 1], ["a", "b"])]
    assert len({kb.data.Images(*arguments).digest() for arguments in sets * 2}) == 4


def test_divergence_is_named(tmp_path):
    with pytest.raises(FloatingPointError, match="diverged in epoch 1"):
        kb.experiments.run_recipe(tiny(learning_rate=1e30), tmp_path, verbose=0)


def test_the_model_ends_as_the_mean_of_its_last_epochs():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    average = WeightAverage(model, first_epoch=1, epochs=3)
    for epoch, value in enumerate([100.0, 2.0, 5.0]):
        model.set_weights([np.full((1, 1), value)])
        average.end_epoch(epoch)
    assert model.get_weights()[0] == 3.5
