"""scikit-learn estimators for tables."""

from keras_boostres.tabular import inspecting  # noqa: F401  (it registers itself)
from keras_boostres.tabular.pointwise import BoostResClassifier, BoostResRegressor
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.tabular.storage import load
from keras_boostres.tabular.streaming import fit_file

__all__ = ["BoostResClassifier", "BoostResRanker", "BoostResRegressor", "fit_file", "load"]
