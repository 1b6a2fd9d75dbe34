"""The base of the three estimators, which adapt a `FittedTable` to scikit-learn."""

import copy
import dataclasses
import inspect
import tempfile
import warnings
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from keras_boostres._display import is_in_notebook
from keras_boostres._io.archives import load_model
from keras_boostres._typing import Config, PathLike
from keras_boostres.distribute import staged_on_chief
from keras_boostres.loading import read_config, register_reader
from keras_boostres.objectives import Objective
from keras_boostres.tabular import storage
from keras_boostres.tabular.adapter import TableAdapter
from keras_boostres.tabular.config import AutoConfig, QuantileConfig
from keras_boostres.tabular.fitted.explanations import explain
from keras_boostres.tabular.fitted.summary import Summary, summarise_table
from keras_boostres.tabular.fitted.table import FittedTable, Labelled
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.training.fitting import FitOptions


class TableEstimator(BaseEstimator):
    """What the classifier, the regressor and the ranker share.

    Attributes:
        auto_config: The tuned defaults. Tests and benchmarks set others on an instance.
        table_: All that `fit` learns. It is replaced only once a call has succeeded.
    """

    auto_config = AutoConfig()
    max_steps: int | None
    table_: FittedTable

    @property
    def model_(self) -> TableModel:
        """The `keras.Model`, which takes the features that `encode` gives."""
        return self._fitted.model

    @property
    def feature_importances_(self) -> np.ndarray | None:
        """How far predictions move when each column is shuffled. They sum to 1."""
        return self._fitted.importances

    @property
    def validation_scores_(self) -> dict[str, dict[str, float]] | None:
        """The scores of the "model" and of a "constant" on the rows that `fit` held out."""
        return self._fitted.validation_scores

    @property
    def n_features_in_(self) -> int:
        """The number of columns of the training table."""
        return len(self._fitted.reader.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the training table's columns, if it had any."""
        if not self._fitted.reader.has_names:
            raise AttributeError("The training table had no column names.")
        return np.array(self._fitted.reader.names, object)

    def encode(self, X: Any) -> np.ndarray:
        """Return the float32 features that `model_` takes.

        Args:
            X: A table like the training table.
        """
        return self._fitted.with_target_encoding(self._fitted.encode(X)).x

    def summary(self) -> Summary:
        """Show how each column is read, the plan, the members and the validation scores.

        It prints them, except in a notebook, which renders the result.

        Returns:
            An object whose `tables` holds a DataFrame for each title.
        """
        summary = summarise_table(self._fitted)
        if not is_in_notebook():
            print(summary)
        return summary

    def explain(self, X: Any) -> pd.DataFrame:
        """Return each column's contribution to each row's prediction, as sampled Shapley values.

        Args:
            X: A table like the training table.

        Returns:
            A DataFrame of "baseline" and every input column, in which a row sums to its
            prediction. With several targets, `explain(X)[target]` is the table of one, by its
            name in a DataFrame y or else by its number.
        """
        return explain(self._fitted, X)

    def save(self, path: PathLike) -> None:
        """Write the estimator to a file, atomically. `kb.load` reads it back.

        Args:
            path: A name that ends in ".keras".
        """
        saved = self._as_saved()
        storage.check_model_path(path)
        with staged_on_chief(path) as scratch:
            storage.write(saved, scratch)

    def export(self, path: PathLike, format: str = "saved_model") -> Path | str:
        """Write a model that takes raw columns, and return its folder or file.

        Args:
            path: As in `kb.export`.
            format: "saved_model", or "onnx" if every column holds numbers.
        """
        from keras_boostres.tabular.fitted.export import export_table

        return export_table(self._fitted, path, format)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "table_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the `.keras` file, so that a pickle names no module that may move."""
        kind, state, content = type(self), dict(vars(self)), None
        if state.pop("table_", None) is not None:
            with tempfile.TemporaryDirectory() as folder:
                storage.write(self._as_saved(), file := Path(folder, "model.keras"))
                content = file.read_bytes()
            if isinstance(state.get("objective"), Objective):
                del state["objective"]
            state.pop("init_model", None)  # its trees are in the file, and it lists every category
        return unpickle, (kind.__name__ if _is_ours(kind) else kind, content), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return a copy. It keeps the `init_model`, which a pickle leaves out for privacy."""
        restore, arguments, state = self.__reduce_ex__(None)
        if hasattr(self, "init_model"):
            state["init_model"] = self.init_model
        other = restore(*arguments)
        vars(other).update(copy.deepcopy(state, memo))
        return other

    @property
    def _fitted(self) -> FittedTable:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self.table_

    def _keras_adapter(self) -> TableAdapter:
        """Join `kb.truncate`, `kb.staged_predict` and the plots, as an `adapters.Estimator`."""
        return TableAdapter(self, self._fitted)

    def _fit_options(self) -> FitOptions:
        """Collect the parameters that this kind of estimator has. The others keep defaults."""
        names = [field.name for field in dataclasses.fields(FitOptions)]
        return FitOptions(**{name: getattr(self, name) for name in names if hasattr(self, name)})

    def _quantile_config(self) -> QuantileConfig:
        return self._fitted.quantile_config(self.auto_config, self.max_steps)

    def _as_saved(self) -> storage.Saved:
        """Return what a file holds of this estimator."""
        kind = type(self)
        ours = next(filter(_is_ours, kind.__mro__))
        subclass = None if kind is ours else _full_name(kind)
        return storage.Saved(ours.__name__, subclass, self.get_params(deep=False), self._fitted)


def read_eval_set(eval_set: Any) -> Labelled | None:
    """Take (X, y) or (X, y, sample_weight), alone or, as LightGBM does, in a list of one."""
    if eval_set is None:
        return None
    parts = eval_set[0] if len(eval_set) == 1 else eval_set
    if len(parts) not in (2, 3) or type(parts[0]) is tuple:  # a Table is a named tuple
        raise ValueError(
            "`eval_set` must be one pair (X, y) or one triple (X, y, sample_weight), or a list "
            "that holds one of these."
        )
    return Labelled(*parts)


def _load(file: Path, config: Config, shown_as: PathLike) -> TableEstimator | keras.Model:
    """Return the estimator in a file, or the model alone if only `model_` was saved."""
    if not config.get("record"):
        return load_model(file)
    return _restore(storage.read(file, config, shown_as))


register_reader(TableModel, _load)


def unpickle(kind: str | type, content: bytes | None) -> Any:
    """Restore what `__reduce_ex__` stored. Pickles name this function."""
    estimator: Any = object.__new__(_our_class(kind) if isinstance(kind, str) else kind)
    if content is not None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "model.keras")).write_bytes(content)
            _, config = read_config(file, "The pickle")
            # Whoever loads a pickle already trusts its code.
            saved = storage.read(file, config, "The pickle", safe_mode=False)
        vars(estimator).update(vars(_restore(saved)))
    return estimator


unpickle.__module__ = "keras_boostres.tabular"  # stored in pickles, so it must stay there


def _restore(saved: storage.Saved) -> TableEstimator:
    """Return the fitted estimator that a file holds."""
    kind = _class_of(saved)
    accepted = inspect.signature(kind).parameters
    estimator = kind(**{name: v for name, v in saved.parameters.items() if name in accepted})
    estimator.table_ = saved.table
    return estimator


def _class_of(saved: storage.Saved) -> type:
    """Find the user's subclass among those that exist: a file must not make us import anything."""
    kinds = [_our_class(saved.estimator)]
    if saved.subclass is None:
        return kinds[0]
    for kind in kinds:
        if saved.subclass in (_full_name(kind), kind.__name__):
            return kind
        kinds += kind.__subclasses__()
    message = f"{saved.subclass} is not imported, so the model opens as a {saved.estimator}."
    warnings.warn(message, stacklevel=4)
    return kinds[0]


def _our_class(name: str) -> type:
    return next(kind for kind in TableEstimator.__subclasses__() if kind.__name__ == name)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("keras_boostres.")


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
