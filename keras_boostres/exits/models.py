"""The models that `kb.early_exit` returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.keras_internals import AfterLoading, graph_of, take_inputs_as_given
from keras_boostres._checks import check_number
from keras_boostres._outputs import LOGITS, gives_logits
from keras_boostres._typing import Rates, Shape, Tensor
from keras_boostres.exits.blocks import (
    Address,
    flat_graph,
    shared_head_of,
    with_summaries,
)
from keras_boostres.exits.cascade import Cascade, Scheduler
from keras_boostres.exits.layers import Exit, FirstInput, has_binary_units
from keras_boostres.exits.report import Report, report_on
from keras_boostres.exits.rows import Batches, preprocessed
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.replay import calls_between, ids_of, new_inputs
from keras_boostres.layers.image_input import class_names_of, share_class_names
from keras_boostres.models.base import ConfiguredModel
from keras_boostres.stages import as_staged


class EarlyExitModel(ConfiguredModel):
    """A model whose rows each stop at the first exit with a score above `threshold`.

    Attributes:
        model: The whole model.
        activation: The name of the activation that the answers have passed through.
        guarantee: The fields of a `Guarantee`, if the threshold was calibrated.
    """

    model: keras.Model
    threshold: float
    activation: str
    guarantee: dict[str, Any] | None

    def __init__(self, **kwargs: Any) -> None:
        # Its layers keep their own dtypes. Under another policy Keras would round folded kernels.
        super().__init__(**kwargs | {"dtype": "float32"})
        self.supports_jit = keras.backend.backend() == "jax"  # elsewhere the batch shrinks
        self.autocast = False
        take_inputs_as_given(self)  # each input has a dtype of its own
        self._cascade: Cascade | None = None
        self._when_loaded = AfterLoading(self.prepare)
        self.built = True

    def lay_out(self) -> Cascade:
        """Return a new cascade, from the layers and weights as they are now."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Lay the cascade out anew, as a change of weights requires: it may hold constants."""
        self._cascade, self.predict_function = self.lay_out(), None

    # Keras reads every property as it loads a file, before the weights are there. So the next two
    # are methods.
    def cascade(self) -> Cascade:
        """Return the stages, which are laid out on first use."""
        self._cascade = self._cascade or self.lay_out()
        return self._cascade

    def scheduler(self) -> Scheduler:
        """Return the compiled stages. They are kept where Keras keeps, and resets, its own."""
        if getattr(self, "predict_function", None) is None:
            self.predict_function = Scheduler(self.cascade(), self.variables)
        return self.predict_function

    @property
    def input(self) -> Any:
        return new_inputs(self.model)

    @property
    def input_shape(self) -> Shape:
        return keras.tree.map_structure(lambda x: x.shape, self.input)

    @property
    def without_exits(self) -> Callable[..., Tensor]:
        """The whole model, which is what `kb.truncate` gives at full depth."""
        return self.model.__call__

    @property
    def class_names(self) -> tuple[Any, ...] | None:
        """The name of each output, if the whole model has any."""
        return class_names_of(self.model)

    def call(self, inputs: Any) -> Tensor:
        return self.cascade().run(inputs, self.threshold)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        (output,) = self.cascade().stages[-1].results
        return keras.KerasTensor(output.shape, output.dtype)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> np.ndarray:
        """Predict as any Keras model does. Rows that go on are pooled into full batches."""
        batches = Batches(x, self.model, batch_size)
        hooks = keras.callbacks.CallbackList(
            callbacks,
            add_progbar=verbose != 0,
            model=self,
            verbose=verbose,
            epochs=1,
            steps=steps or batches.count,
        )

        def with_callbacks() -> Any:
            for step, (inputs, _) in enumerate(itertools.islice(batches, steps)):
                hooks.on_predict_batch_begin(step)
                yield inputs
                hooks.on_predict_batch_end(step)

        hooks.on_predict_begin()
        answers = self.scheduler().predict(with_callbacks(), self.threshold)
        hooks.on_predict_end()
        return answers

    def predict_on_batch(self, x: Any) -> np.ndarray:
        return self.scheduler().predict([preprocessed(x, self.model)], self.threshold)

    def exit_stages(self, x: Any, batch_size: int | None = None) -> np.ndarray:
        """Return the block, counted from 1, at which each row stops.

        Args:
            x: Rows, in any form that `predict` takes.
            batch_size: The number of rows in a batch, for arrays. Defaults to 32.
        """
        batches = (inputs for inputs, _ in Batches(x, self.model, batch_size))
        return self.scheduler().run(batches, self.threshold)[1]

    def report(self, x: Any, *, batch_size: int | None = None, verbose: int = 1) -> Report:
        """Show the exits, the rows that take each, the guarantee, and the measured times.

        It prints them, except in a notebook, which renders the result with a plot of speed against
        disagreement. Elsewhere `plot()` on the result draws that.

        Args:
            x: Rows that the exits were not made from, in any form that `predict` takes.
            batch_size: The number of rows in a batch, for arrays. Defaults to 32.
            verbose: 0 prints nothing.
        """
        return report_on(self, Batches(x, self.model, batch_size), verbose)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "An early-exit model does not train. Train the model, then call `kb.early_exit` again."
        )

    def count_stages(self) -> int:
        return self.cascade().numbers[-1]

    def stage_rates(self) -> Rates:
        return as_staged(self.model).stage_rates()


@keras.saving.register_keras_serializable(package="keras_boostres")
class EarlyExit(EarlyExitModel):
    """Stops at a shared head's read-outs, where a class is likelier than `confidence`.

    It shares the model's weights, and follows their training.
    """

    config_names = ("model", "confidence", "guarantee")

    def __init__(
        self,
        model: keras.Model,
        confidence: float,
        guarantee: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("confidence", confidence, 0, 1, ends="[]")
        self.model, self.confidence, self.guarantee = model, confidence, guarantee
        self._follows_training = True

    @property
    def threshold(self) -> float:  # type: ignore[override]
        return self.confidence

    def lay_out(self) -> Cascade:
        graph = flat_graph(self.model, opens=lambda layer: False) if graph_of(self.model) else None
        if graph is None or not (found := shared_head_of(graph)):
            raise ValueError(
                "Pass `data`, some unlabelled rows to make exits from. Without it, early_exit "
                "takes a model with a shared head, such as kb.zoo.resnet20_shared() or "
                f"kb.boostify(model, shared_head=True). Received: {self.model!r}."
            )
        head, features, read_out = found
        self.activation = read_out.activation
        if self.activation == "sigmoid" and graph.output.shape[1] > 1:
            raise ValueError(
                "`confidence` needs one class a row, and this model has several labels."
            )

        results = []
        for each in features:
            logits = head([each])[:, 0]
            is_binary = has_binary_units(logits.shape[1], self.activation)
            chances = ops.softmax(ops.pad(logits, [(0, 0), (1, 0)]) if is_binary else logits)
            results.append([read_out.link(logits), ops.max(chances, axis=1)])
        results[-1].pop()  # every row stops at the last read-out, so it needs no score
        calls, numbers = graph.calls_for(results), range(1, len(results) + 1)
        return Cascade.cut(
            graph.inputs, calls, results, numbers, follow_training=self._follows_training
        )

    def with_norms_folded(self) -> "EarlyExit":
        """Return a twin for an export, whose convolutions are folded once and for all."""
        twin = EarlyExit(self.model, self.confidence, name=self.name)
        twin._follows_training = False
        twin.prepare()
        return twin

    def truncated(self, stages: int) -> keras.Model:
        return as_staged(self.model).truncated(stages)


@keras.saving.register_keras_serializable(package="keras_boostres")
class FittedEarlyExit(EarlyExitModel):
    """Stops at exits that were fitted to the model's own answers.

    Args:
        model: A functional classifier, whose weights will not change.
        opened: The names of the `call` methods that have blocks inside them.
        ends: Where each block ends.
        exits: An `Exit` layer for each block but the last.
        kept: The positions of the exits that save time. The others serve `kb.truncate` alone.
        threshold: The log-odds of agreement above which a row stops.
        guarantee: The fields of the `Guarantee` that the threshold has.
    """

    config_names = ("model", "opened", "ends", "exits", "kept", "threshold", "guarantee")

    def __init__(
        self,
        model: keras.Model,
        opened: Sequence[str],
        ends: Sequence[Address],
        exits: Sequence[Exit],
        kept: Sequence[int],
        threshold: float,
        guarantee: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.exits = list(exits)
        self.model = model  # last, because `kb.export` reads what outputs mean from the last layer
        self.opened, self.ends, self.kept = list(opened), list(ends), list(kept)
        self.threshold, self.guarantee = threshold, guarantee
        self.activation = self.exits[0].activation

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self.prepare()

    def lay_out(self) -> Cascade:
        graph, _, summaries = with_summaries(self.model, self.opened, self.ends)
        results = []
        for index in self.kept:
            answer, score = self.exits[index](summaries[index])
            results.append([ops.cast(answer, graph.output.dtype), score])
        results.append([graph.output])
        numbers = [*(index + 1 for index in self.kept), len(self.ends)]
        return Cascade.cut(graph.inputs, graph.calls_for(results), results, numbers)

    def truncated(self, stages: int) -> keras.Model:
        """Return an ordinary functional model that ends in the exit after this many blocks."""
        model = copied(self.model)  # since its layers may be renamed
        if stages == len(self.ends):
            return model
        graph, _, summaries = with_summaries(model, self.opened, self.ends)
        exit, name = self.exits[stages - 1], LOGITS if gives_logits(model) else "exit"
        head = keras.layers.Dense(exit.units, exit.activation, dtype="float32", name=name)
        features = copied(exit.similarities)(summaries[stages - 1])
        read = ids_of([call.arguments for call in calls_between(graph.inputs, features)])
        if unread := [x for x in keras.tree.flatten(graph.inputs) if id(x) not in read]:
            features = FirstInput()([features, *unread])
        output = head(features)
        head.set_weights([exit.kernel, exit.bias])
        shorter = graph.model_up_to(output, model.name)
        share_class_names(model, shorter)
        return shorter
