import keras
import numpy as np
import pytest

import keras_boostres as kb
from keras_boostres.layers.batched_ensemble import ResNetDTBank
from keras_boostres.layers.scaling import InputScaler

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(600, 4)) * [1, 1e4, 1e-3, 0] + [0, 1e6, 0, 7]).astype("float32")
SIGNAL = X[:, 0] + (X[:, 1] - 1e6) / 1e4


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("resnet_dt_shared", "rare class"),
        ("dndf", "regression"),
        pytest.param("resnet_dt", "rare class", marks=pytest.mark.slow),
        pytest.param("resnet_dt", "regression", marks=pytest.mark.slow),
        pytest.param("resnet_dt_shared", "regression", marks=pytest.mark.slow),
        pytest.param("dndf", "rare class", marks=pytest.mark.slow),
    ],
)
def test_learns_from_unscaled_features(name, task):
    y, classes = (SIGNAL, None) if task == "regression" else ((SIGNAL > 1.8).astype(int), 2)
    model = kb.zoo.create(name, num_features=4, num_classes=classes, num_trees=2, depth=2)
    model.compile(
        keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy" if classes else "mse"
    )
    for _ in range(120):
        model.train_on_batch(X, y)
    predictions = model(X).numpy()
    if classes:
        np.testing.assert_allclose(predictions.sum(1), 1, atol=1e-5)
        assert (predictions.argmax(1) != y).sum() < y.sum() / 2
    else:
        assert np.mean((predictions[:, 0] - y) ** 2) < 0.2 * y.var()


@pytest.mark.backends
def test_scaler_ignores_missing_values_and_tracks_the_mean():
    holes, scaler = np.where(RNG.random(X.shape) < 0.2, np.nan, X), InputScaler()
    for batch in np.split(holes, [1, 100, 300]):
        scaled = keras.ops.convert_to_numpy(scaler(batch, training=True))
    center = np.nanmean(holes.astype(float), 0)
    np.testing.assert_allclose(scaler.center.numpy(), center, rtol=1e-4)
    np.testing.assert_allclose(scaler.spread.numpy(), np.nanmean(abs(holes - center), 0), rtol=0.03)
    assert not scaled[np.isnan(batch)].any()


def test_wrong_options_say_what_would_work():
    with pytest.raises(ValueError, match="num_classes=None"):
        kb.zoo.resnet_dt(4, 1)
    with pytest.raises(ValueError, match="Did you mean 'tree_dropout'"):
        kb.zoo.resnet_dt_shared(4, 2, dropout=0.1)


def test_each_network_of_a_bank_is_the_zoos_resnet_dt():
    bank = ResNetDTBank(2, 3, num_trees=2, depth=2, width=5)
    bank.build((None, 4))
    for weight in bank.trainable_weights:
        weight.assign(np.random.uniform(-1, 1, weight.shape))
    x = np.random.normal(size=(6, 4)).astype("float32")
    for index in range(2):
        model = kb.zoo.resnet_dt(4, None, 2, 2, num_outputs=3, width=5, scale_inputs=False)
        projection = bank.projection[index] * bank.feature_scales[index]
        model.get_layer("projection").set_weights([np.transpose(projection), bank.offset[index]])
        model.get_layer("head").set_weights([bank.head[index], bank.head_bias[index]])
        for stage in range(2):
            tree = [weight[2 * stage + index] for weight in bank.trees.get_weights()]
            model.get_layer(f"tree{stage + 1}").set_weights(tree)
            model.get_layer(f"tree{stage + 1}_add").theta.assign(0.1 * bank.theta[stage, index])
        np.testing.assert_allclose(bank(x)[:, index], model(x), atol=1e-4)
