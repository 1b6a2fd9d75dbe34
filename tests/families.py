"""A tiny trained model of each family. Run this file to write missing fixtures, or the named ones.

Never rewrite a fixture: each stands for files that users have already saved.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import keras_boostres as kb
from keras_boostres.exits import planning
from keras_boostres.exits.scheduler import RowScheduler
from keras_boostres.tabular.config import AutoConfig, BlendConfig

FIXTURES = Path(__file__).parent / "fixtures"

X = np.c_[np.sin(np.arange(144).reshape(48, 3) ** 2), np.arange(48) % 3].astype("float32")
Y = (X[:, 0] > 0) + (X[:, 3] == 1).astype(int)
IMAGES = (X.reshape(48, 2, 2, 1).repeat(2, 1).repeat(2, 2) + 1) * 80
TABLE = pd.DataFrame(
    {
        "size": X[:, 0],
        "colour": np.array(["red", "green", None])[np.arange(48) % 3],
        "day": pd.date_range("2024-01-01", periods=48),
    }
)
SMALL_TREES = {"num_trees": 2, "depth": 2}

TREES_ALONE = AutoConfig(
    deep_boosting=None, extra_trees=None, ensemble=None, blend=BlendConfig(enough_held_out=1)
)


def configured(estimator, **changes):
    """Return the estimator, with `TREES_ALONE` and these changes for its `AutoConfig`."""
    estimator.auto_config = dataclasses.replace(TREES_ALONE, **changes)
    return estimator


def trees_alone(estimator):
    """Return the estimator, with boosted trees on one fold and no other member. It fits quickly."""
    return configured(estimator)


def one_by_one(x, filters, strides):
    return keras.layers.Conv2D(filters, 1, strides)(x)


def resnet(variant):
    options = {"input_shape": (4, 4, 1), "num_classes": 3, "block": one_by_one, "max_norm": 9.0}
    return kb.zoo.resnet(8, variant=variant, **options)


def imported():
    source = HistGradientBoostingClassifier(
        max_iter=2, min_samples_leaf=5, categorical_features=[3]
    )
    return kb.from_trees(source.fit(X, Y))


def dense_layers(units):
    return [keras.layers.Dense(units) for _ in range(2)]


MODELS = {
    "resnet_shrinkage": lambda: resnet("shrinkage"),
    "resnet_shared": lambda: resnet("shared"),
    "resnet_dt": lambda: kb.zoo.resnet_dt(4, 3, width=4, **SMALL_TREES),
    "resnet_dt_shared": lambda: kb.zoo.resnet_dt_shared(4, 3, width=4, **SMALL_TREES),
    "dndf": lambda: kb.zoo.dndf(4, 3, **SMALL_TREES),
    "adanet_dt": lambda: kb.zoo.adanet_dt(4, 3, passes_per_round=1, **SMALL_TREES),
    "grownet": lambda: kb.zoo.grownet(4, "multiclass", 2, 4, num_classes=3),
    "online_boosting": lambda: kb.models.OnlineBoosting(
        dense_layers(3), "multiclass", num_classes=3
    ),
    "boost_resnet": lambda: kb.models.BoostResNet(dense_layers(4), 3, passes_per_round=1),
    "imported": imported,
    "softened": lambda: kb.trees.soften(imported(), X),
}
ESTIMATORS = {
    "classifier": lambda: kb.BoostResClassifier(max_steps=2).fit(TABLE[:19], Y[:19].astype(str)),
    "regressor": lambda: kb.BoostResRegressor("dndf", max_steps=2, model_options=SMALL_TREES).fit(
        TABLE, X[:, 1]
    ),
    "ranker": lambda: kb.BoostResRanker(
        "grownet", max_steps=2, model_options={"num_stages": 2, "hidden_units": 4}
    ).fit(TABLE, Y, group=[8] * 6),
}
# Format 2: columns with a stored format, shifted targets, and imports that know their source.
WRITTEN = TABLE.assign(
    size=TABLE["size"].map("${:.2f}".format), day=TABLE["day"].dt.strftime("%d/%m/%Y")
)
ORDERED = TABLE.assign(size=None, colour=pd.Categorical(TABLE["colour"], ordered=True))
TINY = {"model": "dndf", "max_steps": 2, "model_options": SMALL_TREES}
FORMAT_2 = {
    "classifier_2": lambda: kb.BoostResClassifier(**TINY).fit(WRITTEN, Y),
    "regressor_2": lambda: kb.BoostResRegressor(**TINY).fit(ORDERED, 1e9 + Y),
    "imported_2": imported,
}
NOTES = pd.DataFrame({"note": [f"{a} by {b}" for a in "abcdefgh" for b in "uvwxyz"], "years": 2.0})


def with_stem():
    stem = keras.Sequential([keras.Input((4,), name="features"), kb.layers.EnsembleDense(4, 2)])
    return kb.zoo.grownet(None, "multiclass", 2, 4, num_classes=3, stem=stem, members=2)


def boostified():
    x = inputs = keras.Input((4,), name="features")
    for width in (4, 6):
        x = keras.layers.Dense(width)(x)
        x = x + keras.layers.Dense(width, "relu")(x)
    return kb.boostify(keras.Model(inputs, keras.layers.Dense(3, "softmax")(x)), shared_head=True)


MODELS |= {"grownet_stem": with_stem, "boostified": boostified}
# Format 3: target statistics, an exposure, intervals and a background.
FORMAT_3 = {
    "regressor_3": lambda: kb.BoostResRegressor(
        **TINY, objective="tweedie", exposure="years", cv=3
    ).fit(TABLE.join(NOTES), Y),
    "early_exit": lambda: kb.early_exit(trained("boostified")[0], 0.6),
}
# One estimator, written by the code of formats 1, 3 and 4. Its last five cities are rare.
NAMES = ["İzmir", "ΟΔΟΣ", "Straße", "서울", "São Paulo", "Diyarbakır", "Łódź"]  # noqa: RUF001
CITY = np.repeat(np.arange(7), [16, 12, 4, 4, 4, 4, 4])
CITIES = pd.DataFrame({"şehir": np.array(NAMES)[CITY], "size": X[:, 0]})
RESPELT = pd.concat(
    [CITIES, *(CITIES.replace({n: f(n) for n in NAMES}) for f in (str.upper, str.lower))]
)
NON_ASCII = {
    f"cities_{version}": lambda: kb.BoostResRegressor(**TINY | {"max_steps": 30}).fit(
        CITIES, CITY % 3 * (1 + X[:, 1])
    )
    for version in (1, 3, 4)
}
SHIFTS = WRITTEN.join(NOTES).assign(start=[f"{hour % 24:02}:30" for hour in range(48)])


def named_resnet():
    model = resnet("shared")
    model.class_names = ["a", "b", "c"]
    return model


def online_regression():
    model = kb.models.OnlineBoosting(dense_layers(1))
    model.compile()
    model.fit(X, 20 + 5 * X[:, 0], batch_size=24, verbose=0)
    return model


def fitted_exits():
    """Exits are kept by the clock, so the last block is slow, and some rows must stop."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((4,), name="features")
    for steps in (1, 400):
        repeated = keras.layers.Dense(4, "tanh")(keras.layers.RepeatVector(steps)(x))
        x = x + keras.layers.SimpleRNN(4)(repeated)
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(x))
    fast = kb.early_exit(model, data=np.random.uniform(-1, 2, (300, 4)), max_disagreement=0.03)
    assert set(fast.exit_stages(X)) == {1, 2}
    return fast


# Format 4: times of day, a unit for each target, seen rows, class names, scaled online targets, a
# shared head that is the model's own layer, and fitted exits.
FORMAT_4 = {
    "regressor_4": lambda: kb.BoostResRegressor(**TINY, objective="huber").fit(
        SHIFTS, X[:, :2] * [1, 50]
    ),
    "resnet_named": named_resnet,
    "online_regression": online_regression,
    "boostified_4": boostified,
    "fitted_exits": fitted_exits,
    "truncated_exits": lambda: kb.truncate(fitted_exits(), 1),
}


def monotone():
    keras.utils.set_random_seed(0)
    first = kb.layers.MonotoneDense(6, "relu", monotonic_cst=[1, -1, 0, 0], members=2)
    return keras.Sequential([keras.Input((4,)), first, kb.layers.MonotoneDense(1, members=2)])


FORMAT_4 |= {"monotone": monotone}


def lightgbm_file():
    """Its columns are a category, and times that float32 cannot separate."""
    import lightgbm

    options = {"min_child_samples": 2, "min_data_in_bin": 1, "min_data_per_group": 2, "verbose": -1}
    fitted = lightgbm.LGBMClassifier(n_estimators=2, num_leaves=6, **options).fit(TIMED, Y > 0)
    with tempfile.TemporaryDirectory() as folder:
        fitted.booster_.save_model(f"{folder}/model.txt")
        return kb.from_trees(f"{folder}/model.txt")


TIMED = pd.DataFrame({"sold at": 1.7e9 + 9.0 * X[:, 0].astype(float)}).join(
    TABLE["colour"].astype("category")
)
FORMAT_4 |= {"lightgbm_file": lightgbm_file}
# Format 5: arrays as an asset, monotone networks, a calibration, and quantiles with an exposure.
FORMAT_5 = {
    "classifier_5": lambda: (
        kb.BoostResClassifier(monotonic_cst={"size": 1}, max_steps=2)
        .fit(TABLE[:19], Y[:19] > 0)
        .calibrate(TABLE[19:], Y[19:] > 0)
    ),
    "regressor_5": lambda: kb.BoostResRegressor(
        objective="poisson", exposure="years", max_steps=2
    ).fit(TABLE.join(NOTES), Y),
}


def rising_trees(x, signs):
    booster = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=5, monotonic_cst=signs)
    return booster.fit(x, Y)


# Format 6: trees with bounds on their leaves, an init_model's schema, and a ranker whose members'
# scores are divided by their spreads.
FORMAT_6 = {
    "monotone_trees": lambda: kb.from_trees(rising_trees(X, [1, 0, 0, 0])),
    "init_model_6": lambda: kb.BoostResRegressor(
        init_model=rising_trees(TABLE[["size"]], [1]), max_steps=1
    ).fit(TABLE[["size"]][:19], Y[:19]),
    "ranker_6": lambda: trees_alone(
        kb.BoostResRanker(max_steps=12, model_options={"hidden_units": 8, "learning_rate": 0.1})
    ).fit(TABLE, 1 + X[:, 0] + X[:, 3], group=[4] * 12),
}


def int8_exits():
    """Exits are kept by the clock, so the costs are given: int8 takes a quarter of the time."""

    def costs(scheduler, rows, size):
        seconds = 0.25 if isinstance(scheduler, RowScheduler) else 1
        return planning.Costs(np.full(2, seconds), np.full(1, 0.01), size)

    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((4,), name="features")
    for _ in range(2):
        x = x + keras.layers.Dense(4)(keras.layers.Dense(8, "tanh")(x))
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(x))
    with mock.patch.object(planning, "measured_costs", costs):
        return kb.early_exit(model, data=np.random.uniform(-1, 2, (900, 4)), precision="int8")


# Its early-exit models have a record, a probe and int8 stages.
FORMAT_6 |= {
    "int8_exits": int8_exits,
    "calibrated_read_outs": lambda: kb.early_exit(
        trained("boostified")[0], validation_data=np.random.rand(60, 4), max_disagreement=0.05
    ),
}


def inputs_of(name):
    return IMAGES if name in ("resnet_shrinkage", "resnet_shared", "resnet_named") else X


def trained(name, batch_size=48, **compile_options):
    keras.utils.set_random_seed(0)
    model = MODELS[name]()
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", **compile_options)
    history = model.fit(inputs_of(name), Y, batch_size, epochs=2, shuffle=False, verbose=0)
    return model, history.history["loss"]


def predictions(name, model):
    if name == "lightgbm_file":
        return model.predict(TIMED, verbose=0)
    if isinstance(model, keras.Model):
        return keras.ops.convert_to_numpy(model(inputs_of(name)))
    if name == "regressor_4":
        return model.predict(SHIFTS) / [1, 50]
    if name == "cities_1":
        return model.predict(RESPELT)
    if name in NON_ASCII:
        return np.c_[model.predict_interval(RESPELT, 0.7), model.explain(RESPELT)]
    if name == "regressor_5":
        return model.predict_quantiles(TABLE.join(NOTES))
    if name == "regressor_3":
        rows = TABLE.join(NOTES)
        return np.c_[model.predict_interval(rows, 0.5), model.explain(rows).sum(axis=1)]
    return getattr(model, "predict_proba", model.predict)(TABLE)


BUILT = ESTIMATORS | FORMAT_2 | FORMAT_3 | FORMAT_4 | FORMAT_5 | FORMAT_6 | NON_ASCII

if __name__ == "__main__":
    for name in sys.argv[1:] or [*MODELS, *BUILT]:
        if not (FIXTURES / f"{name}.keras").exists():
            model = trained(name)[0] if name in MODELS else BUILT[name]()
            model.save(FIXTURES / f"{name}.keras")
            np.save(FIXTURES / f"{name}.npy", predictions(name, model))
