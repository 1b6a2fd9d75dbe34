"""Image experiments from TOML recipes."""

from keras_boostres.experiments.recipe import read_recipe
from keras_boostres.experiments.runner import run_recipe

__all__ = ["read_recipe", "run_recipe"]
