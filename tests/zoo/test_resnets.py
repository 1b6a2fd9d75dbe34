import warnings

import keras
import numpy as np
import pytest
from keras import ops
from PIL import Image
from scipy.special import log_softmax

import keras_boostres as kb
from keras_boostres._outputs import OutputMeaning, meaning_of
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm
from keras_boostres.layers.image_input import class_names_of, image_record

SMALL = {"input_shape": (8, 8, 1), "num_classes": 3}
X = np.random.default_rng(0).uniform(0, 255, (6, 8, 8, 1)).astype("float32")
Y = np.array([0, 1, 2, 0, 1, 2])


def test_shrinkage_at_zero_is_the_keras_sample():
    plain, shrinkage = kb.zoo.resnet20(), kb.zoo.resnet20_shrinkage()
    assert (plain.count_params(), shrinkage.count_params()) == (274_442, 274_451)
    for layer in plain.layers:
        if layer.weights:
            shrinkage.get_layer(layer.name).set_weights(layer.get_weights())
    images = np.random.uniform(0, 255, (2, 32, 32, 3))
    np.testing.assert_array_equal(plain(images), shrinkage(images))


@pytest.mark.slow
def test_version_2_has_the_size_of_the_keras_sample():
    assert kb.zoo.resnet(56, 2, "plain").count_params() == 1_673_738


@pytest.mark.backends
@pytest.mark.parametrize(("depth", "version"), [(8, 1), (11, 2)])
def test_shared_loss_is_the_weighted_mean_over_read_outs(depth, version):
    model = kb.zoo.resnet(depth, version, "shared", module_weights=[1, 2, 5], l2=0, **SMALL)
    model.compile("sgd", "sparse_categorical_crossentropy")
    logits = ops.convert_to_numpy(keras.Model(model.input, model.get_layer("head").output)(X))
    losses = -log_softmax(logits, -1)[np.arange(6), :, Y]
    if keras.backend.backend() != "tensorflow":  # the others clip probabilities
        losses = np.minimum(losses, -np.log(1e-7))
    weights = np.arange(6, dtype="float32")
    expected = np.mean(weights * (losses @ [1 / 8, 2 / 8, 5 / 8]))
    assert model.test_on_batch(X, Y, weights) == pytest.approx(expected, 1e-3)


@pytest.mark.backends
def test_options_train_together_and_reload(tmp_path):
    def block(x, filters, strides):
        return keras.layers.Conv2D(filters, 3, strides, padding="same")(x)

    options = {"block": block, "max_norm": 2.0, "kernel_max_norm": 0.5, "frozen_head": True}
    model = kb.zoo.resnet(8, 1, "shared", eta=0.5, theta_bounds=(-1, 1), **options, **SMALL)
    head = model.get_layer("head").get_weights()[0]
    is_tensorflow = keras.backend.backend() == "tensorflow"  # where tracing would take most time
    model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=is_tensorflow)
    model.fit(X, Y, verbose=0)
    np.testing.assert_array_equal(model.get_layer("head").get_weights()[0], head)
    assert model.get_layer("stack2_block1_add").theta.numpy() != 0
    stem = model.get_layer("stem_conv").get_weights()[0]
    assert np.sqrt((stem**2).sum((0, 1, 2))).max() <= 0.5 + 1e-6

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(X, Y, verbose=0) == pytest.approx(model.evaluate(X, Y, verbose=0))


def test_nested_shared_model_is_scored_on_its_last_read_out():
    inner = kb.zoo.resnet(8, variant="shared", l2=0, **SMALL)
    outer = keras.Sequential([inner])
    outer.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.warns(UserWarning, match="only the last read-out"):
        loss = outer.test_on_batch(X, Y)
    assert loss == pytest.approx(-np.log(inner(X).numpy()[np.arange(6), Y]).mean(), 1e-4)


def test_any_image_size_works_when_the_shape_is_free():
    model = kb.zoo.resnet(8, variant="shared", input_shape=(None, None, 2))
    assert model(np.ones((1, 5, 11, 2))).shape == (1, 10)


def test_fused_batch_norm_equals_the_stock_layer():
    fused, stock = FusedBatchNorm(momentum=0.5), keras.layers.BatchNormalization(momentum=0.5)
    x = X[:2, :2, :2]
    np.testing.assert_allclose(fused(x, training=True), stock(x, training=True), atol=1e-5)
    np.testing.assert_allclose(fused.get_weights(), stock.get_weights(), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_resnet_trains_under_a_policy_of_one_dtype(dtype, policy):
    layer = FusedBatchNorm(momentum=0.5, dtype=dtype)
    outputs = ops.cast(layer(X, training=True), "float32")
    np.testing.assert_allclose(outputs, (X - X.mean()) / X.std(), atol=0.03)
    np.testing.assert_allclose(ops.cast(layer.moving_mean, "float32"), X.mean() / 2, rtol=0.01)
    policy(dtype)
    model = kb.zoo.resnet(8, frozen_stacks=2, **SMALL)
    model.compile(keras.optimizers.SGD(0.02), "sparse_categorical_crossentropy", run_eagerly=True)
    assert model.train_on_batch(X, Y) > model.train_on_batch(X, Y)


def test_class_names_survive_saving_and_rebuilding_but_not_another_head(tmp_path):
    model = kb.zoo.resnet(8, variant="plain", **SMALL)
    model.class_names, image_record(model).crop = ["a", "b", "c"], 0.9
    model.save(tmp_path / "own.keras")
    model.save_weights(tmp_path / "own.weights.h5")
    copy = kb.zoo.resnet(8, variant="plain", weights=tmp_path / "own.weights.h5", **SMALL)
    np.testing.assert_array_equal(copy(X), model(X))
    loaded, boosted = kb.load(tmp_path / "own.keras"), kb.boostify(model, shared_head=True)
    for derived in (copy, loaded, boosted, kb.truncate(boosted, 1), kb.truncate(model, 1)):
        assert (class_names_of(derived), image_record(derived).crop) == (("a", "b", "c"), 0.9)

    assert class_names_of(keras.Model(model.input, keras.layers.Dense(3)(model.output))) is None
    copy.get_layer("head").kernel.assign_add(np.ones((64, 3)))  # as a loop of one's own would
    assert copy.class_names is None
    with pytest.raises(ValueError, match="each of the model's 3 outputs"):
        model.class_names = ["a", "b"]


def test_fit_records_named_classes_and_forgets_names_that_may_be_untrue():
    model = kb.zoo.resnet(8, frozen_stacks=3, **SMALL)
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    model.class_names = ["a", "b", "c"]
    model.fit(X, Y, verbose=0)
    assert model.class_names == ("a", "b", "c")
    model.fit(kb.data.Images(X, Y, ["d", "e", "f"]).batches(), shuffle=False, verbose=0)
    assert model.class_names == ("d", "e", "f")
    with pytest.warns(UserWarning, match="forgets its class names"):
        model.fit(X, Y, verbose=0)
    assert model.class_names is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 21}, r"6n \+ 2.*20.*depth=21"),
        ({"depth": 14, "version": 2}, r"9n \+ 2.*depth=14"),
        ({"variant": "shrink"}, "Did you mean 'shrinkage'"),
        ({"input_shape": (28, 28)}, r"\(height, width, channels\).*\(28, 28\)"),
        ({"num_classes": 1}, "at least 2.*num_classes=1"),
        ({"eta": 2}, r"\(0, 1\].*eta=2"),
        ({"max_nrom": 1}, "Did you mean 'max_norm'"),
        ({"variant": "plain", "eta": 0.5}, "needs a variant"),
        ({"variant": "shared", "module_weights": [1, 2]}, "9 non-negative"),
        ({"block": lambda x, filters, strides: x}, r"16, 16, 32\).*32, 32, 16\)"),
        ({"weights": "imagenet"}, "'cifar10'.*'imagenet'"),
    ],
)
def test_wrong_options_say_what_would_work(options, message):
    with pytest.raises(ValueError, match=message):
        kb.zoo.resnet(**options)


def test_registry_suggests_and_guards_names():
    with pytest.raises(ValueError, match="Did you mean 'resnet20'"):
        kb.zoo.create("resnet_20")
    with pytest.raises(ValueError, match="already"):
        kb.zoo.register(kb.zoo.resnet20)


@pytest.mark.parametrize("name", ["resnet20", "resnet20_shrinkage", "resnet20_shared"])
def test_shipped_weights_know_an_airplane(name):
    sky = np.full((1, 32, 32, 3), (110, 160, 230), "float32")
    sky[0, 15:18, 4:28] = sky[0, 8:25, 15:18] = 60  # a fuselage and wings
    trained = kb.zoo.create(name, weights="cifar10")
    assert np.argmax(trained(sky)) == 0  # airplane


def test_shipped_weights_take_other_sizes_and_classes_but_not_other_channels():
    model = kb.zoo.resnet20(weights="cifar10", input_shape=(None, None, 3))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 20, 3), "uint8"))
    resized = 127.5 * (1 + model.get_layer("rescaling")(np.asarray(image)[None])[0])
    np.testing.assert_allclose(resized, image.resize((32, 32), Image.Resampling.BILINEAR), atol=1.1)
    assert model.class_names[3] == "cat"
    tuned = kb.zoo.resnet20(weights="cifar10", num_classes=3)
    np.testing.assert_equal(tuned.get_weights()[:-2], model.get_weights()[:-2])
    with pytest.raises(ValueError, match="need 3 channels"):
        kb.zoo.resnet20(weights="cifar10", input_shape=(32, 32, 1))


def test_shared_loss_is_the_same_for_a_copy_of_the_prediction():
    model = kb.zoo.resnet(8, variant="shared", **SMALL)
    model.compile("sgd", "sparse_categorical_crossentropy")
    expected = model.compute_loss(X, Y, model(X), training=False)
    np.testing.assert_allclose(model.compute_loss(X, Y, model(X) + 0, training=False), expected)
    with pytest.raises(ValueError, match="Pass `x`"):
        model.compute_loss(y=Y, y_pred=model(X) + 0)


@pytest.mark.parametrize("variant", [pytest.param("plain", marks=pytest.mark.slow), "shared"])
def test_options_of_keras_applications(variant, tmp_path):
    whole = kb.zoo.resnet(8, variant=variant, **SMALL)
    whole.save_weights(tmp_path / "own.weights.h5")

    def built(**options):
        return kb.zoo.resnet(
            8, variant=variant, weights=tmp_path / "own.weights.h5", **SMALL | options
        )

    maps, pooled = built(include_top=False)(X), built(include_top=False, pooling="max", name="body")
    assert (maps.shape, pooled.name) == ((6, 2, 2, 64), "body")
    np.testing.assert_allclose(pooled(X), np.max(maps, (1, 2)))
    np.testing.assert_allclose(
        ops.softmax(built(classifier_activation=None)(X)), whole(X), atol=1e-6
    )
    with pytest.warns(UserWarning, match="gets a new one"):
        regressor = built(num_classes=None, num_outputs=2)
    assert regressor.output_shape == (None, 2)
    np.testing.assert_array_equal(regressor.get_weights()[0], whole.get_weights()[0])


@pytest.mark.parametrize(
    ("suffix", "variants"),
    [("keras", ("shrinkage", "shared")), ("weights.h5", ("shared", "shrinkage"))],
)
def test_a_checkpoint_serves_another_variant_and_other_classes(suffix, variants, tmp_path):
    source, file = kb.zoo.resnet(8, variant=variants[0], **SMALL), tmp_path / f"own.{suffix}"
    rng = np.random.default_rng(0)
    source.set_weights([w + rng.uniform(0, 0.01, w.shape) for w in source.get_weights()])
    (source.save if suffix == "keras" else source.save_weights)(file)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        same = kb.zoo.resnet(8, variant=variants[1], weights=file, **SMALL)
    np.testing.assert_allclose(np.log(same(X)), np.log(source(X)), atol=1e-4)
    with pytest.warns(UserWarning, match=f"own.{suffix} has another head"):
        other = kb.zoo.resnet(8, variant=variants[1], weights=file, **SMALL | {"num_classes": 5})
    np.testing.assert_equal(other.get_weights()[:-2], source.get_weights()[:-2])


def test_weights_that_would_compute_something_else_say_so(tmp_path):
    kb.zoo.resnet(8, eta=0.5, max_norm=2.0, **SMALL).save_weights(file := tmp_path / "a.weights.h5")
    for options, message in [
        ({"variant": "plain"}, "3 thetas"),
        ({"max_norm": 2.0}, r"trained with eta=0\.5"),
        ({"eta": 0.5, "max_norm": 3.0}, r"trained with max_norm=2"),
    ]:
        with pytest.raises(ValueError, match=message):
            kb.zoo.resnet(8, weights=file, **options, **SMALL)
    with pytest.raises(ValueError, match="trained with eta=1"):
        kb.zoo.resnet20_shrinkage(weights="cifar10", eta=0.5)


def test_logits_are_declared_also_in_a_config_that_only_names_them():
    model = kb.zoo.resnet(8, input_shape=(4, 4, 1), classifier_activation=None)
    config = model.get_config()
    identity = keras.layers.Identity(name="class_logits")
    config["layers"][-1].update(keras.saving.serialize_keras_object(identity))
    for each in (model, type(model).from_config(config)):
        assert meaning_of(each) == OutputMeaning("softmax", "linear")
