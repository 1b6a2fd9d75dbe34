"""A shared-head model's graph, cut so that each read-out costs only what it adds."""

from typing import Any

import keras

from keras_boostres._utils.backend import gather
from keras_boostres._utils.typing import Tensor
from keras_boostres.graphs.folding import fold_norms
from keras_boostres.graphs.replay import Call, Recorder, has_graph, new_inputs, replay
from keras_boostres.graphs.residuals import symbolic_tensors
from keras_boostres.layers.read_out import ReadOut

Values = dict[int, Tensor]  # by the id of their symbolic tensors


class Segments:
    def __init__(self, model: keras.Model) -> None:
        calls: list[Call] = []
        if has_graph(model):
            self.inputs = new_inputs(model)
            replay(model, self.inputs, recorder := Recorder(self.inputs), training=False)
            calls = fold_norms(recorder.calls, [], follow_training=True)
        if not calls or not isinstance(calls[-1].operation, ReadOut):
            raise ValueError(
                "early_exit takes a model with a shared head, such as kb.zoo.resnet20_shared() or "
                f"kb.boostify(model, shared_head=True). Received: {model!r}."
            )
        *body, (self.head, ((self.features,), _), _), (self.read_out, _, _) = calls
        self.units = calls[-1].outputs[0].shape[-1]
        if self.read_out.activation == "sigmoid" and self.units > 1:
            raise ValueError("early_exit needs one class a row, and this model has several labels.")

        self._segments: list[list[Call]] = []
        for features in self.features:
            needed, segment = {id(features)}, list[Call]()
            for call in reversed(body):
                if needed & _ids(call.outputs):
                    needed |= _ids(call.arguments)
                    segment.insert(0, call)
            body = [call for call in body if not any(call is own for own in segment)]
            self._segments.append(segment)
        # Keeping the calls keeps their tensors' ids unique.
        self._symbolic = {
            id(x): x for x in symbolic_tensors([self.inputs, [c.outputs for c in calls]])
        }

    def __len__(self) -> int:
        return len(self._segments)

    def start(self, inputs: Any) -> Values:
        pairs = zip(keras.tree.flatten(self.inputs), keras.tree.flatten(inputs), strict=True)
        return {id(symbolic): keras.ops.cast(value, symbolic.dtype) for symbolic, value in pairs}

    def run(self, stage: int, values: Values) -> tuple[Tensor, Values]:
        """The stage's `(rows, units)` logits, and the values that later stages need."""
        values = dict(values)

        def value_of(x: Any) -> Any:
            return values[id(x)] if isinstance(x, keras.KerasTensor) else x

        for operation, arguments, outputs in self._segments[stage]:
            args, kwargs = keras.tree.map_structure(value_of, arguments)
            results = keras.tree.flatten(operation(*args, **kwargs))
            values |= dict(zip(map(id, keras.tree.flatten(outputs)), results, strict=True))
        later = [call.arguments for segment in self._segments[stage + 1 :] for call in segment]
        needed = _ids([later, self.features[stage + 1 :]])
        logits = self.head([values[id(self.features[stage])]])[:, 0]
        return logits, {key: value for key, value in values.items() if key in needed}

    def rows_of(self, values: Values, rows: Tensor) -> Values:
        return {
            key: gather(value, rows) if self._symbolic[key].shape[:1] == (None,) else value
            for key, value in values.items()
        }


def _ids(structure: Any) -> set[int]:
    return set(map(id, symbolic_tensors(structure)))
