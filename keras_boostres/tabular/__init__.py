"""scikit-learn estimators for tables."""

from keras_boostres.loading import load
from keras_boostres.tabular import old_pickles  # noqa: F401  (old files load through it)
from keras_boostres.tabular.classifier import BoostResClassifier
from keras_boostres.tabular.estimator import unpickle  # noqa: F401  (pickles name it)
from keras_boostres.tabular.files.training import fit_file
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.tabular.regressor import BoostResRegressor

__all__ = ["BoostResClassifier", "BoostResRanker", "BoostResRegressor", "fit_file", "load"]
