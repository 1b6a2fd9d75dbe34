"""The few things that we need and `keras.ops` lacks, for each backend."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor

Body = Callable[[Tensor, list[Tensor], Any], Any]

_is_portable = contextvars.ContextVar("is_portable", default=False)


def gradients(
    function: Callable[[list[Tensor]], tuple[Tensor, Any]], values: Sequence[Tensor]
) -> tuple[list[Tensor], Any]:
    """Differentiate the scalar that `function` returns first; pass on what it returns second."""
    values = [ops.copy(value) for value in values]  # tensors, even of variables
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function, has_aux=True)(values)
    if keras.backend.backend() == "torch":
        import torch

        values = [v if v.requires_grad else v.detach().requires_grad_() for v in values]
        with torch.enable_grad():
            scalar, extra = function(values)
        found = torch.autograd.grad(scalar, values, create_graph=True, materialize_grads=True)
        return list(found), extra
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(values)
        scalar, extra = function(values)
    found = tape.gradient(scalar, values, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found], extra


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`, without the cost of wrapping negative indices on TensorFlow."""
    if keras.backend.backend() != "tensorflow":
        return ops.take(values, indices, axis=0)
    return tf.gather(tf.convert_to_tensor(values), indices)


@contextlib.contextmanager
def portable_ops() -> Iterator[None]:
    """Declare that what is traced meanwhile will be converted to ONNX or LiteRT."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def runs_on_tensorflow_kernels() -> bool:
    """Return whether the ops being made will run as they are, and not as XLA, ONNX or LiteRT."""
    if keras.backend.backend() != "tensorflow":
        return False
    return tf.executing_eagerly() or (
        tf.compat.v1.executing_eagerly_outside_functions()
        and tf.__internal__.get_enclosing_xla_context() is None
        and not _is_portable.get()
    )


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply float32 in full. A GPU otherwise rounds the factors to about three digits."""
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
        elif keras.backend.backend() == "torch":
            import torch

            cudnn = torch.backends.cudnn
            for flags in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
                flags.fp32_precision = "ieee"
        else:
            switch = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(switch, tf.config.experimental.tensor_float_32_execution_enabled())
            switch(False)
        yield


def snapshot_of(weights: Sequence[keras.Variable]) -> list[Tensor]:
    """Return the weights as TensorFlow's tensors. Floats become bits, so that NaN equals NaN."""
    values = (tf.convert_to_tensor(weight.value) for weight in weights)
    return [tf.bitcast(each, tf.int32) if each.dtype == tf.float32 else each for each in values]


def are_unchanged(weights: Sequence[keras.Variable], snapshot: Sequence[Tensor]) -> Tensor:
    """Return, as a tensor, whether the weights are still what `snapshot_of` found them to be."""
    pairs = zip(snapshot_of(weights), snapshot, strict=True)
    return tf.reduce_all([True, *(tf.reduce_all(now == before) for now, before in pairs)])


def fold(body: Body, state: Any, stacks: list[Tensor], stop: Tensor) -> Any:
    """Run `state = body(i, [stack[i], ...], state)` for each i below `stop`, with no gradient.

    The bound is a tensor, so one trace serves every number of steps.
    """
    return ops.while_loop(
        lambda i, _: i < stop,
        lambda i, state: (i + 1, body(i, [gather(s, i) for s in stacks], state)),
        (ops.convert_to_tensor(0, "int32"), state),
    )[1]


def differentiable_fold(
    body: Body, state: Any, stacks: list[Tensor], stop: Tensor, start: Tensor = 0
) -> Any:
    """Run the loop of `fold` from `start`, with a gradient.

    No one kind of loop has a gradient on every backend.
    """
    length = stacks[0].shape[0]
    if keras.backend.backend() == "jax":
        import jax

        @jax.checkpoint  # or every skipped step would store a full set of activations
        def step(state: Any, item: tuple[Tensor, list[Tensor]]) -> tuple[Any, None]:
            i, slices = item
            is_inside = (start <= i) & (i < stop)
            return jax.lax.cond(is_inside, lambda: body(i, slices, state), lambda: state), None

        return jax.lax.scan(step, state, (ops.arange(length), stacks))[0]
    if keras.backend.backend() == "torch":
        for i in range(int(start), int(stop)):
            state = body(ops.convert_to_tensor(i), [stack[i] for stack in stacks], state)
        return state
    if tf.__internal__.get_enclosing_xla_context() is None:
        return _fold_by_popping(body, state, stacks, start, stop)
    # The gradient of a gather would have a dynamic shape, which XLA refuses.
    arrays = [tf.TensorArray(s.dtype, length, element_shape=s.shape[1:]).unstack(s) for s in stacks]
    return tf.while_loop(
        lambda i, _: i < stop,
        lambda i, state: (i + 1, body(i, [array.read(i) for array in arrays], state)),
        (start, state),
        maximum_iterations=length,
    )[1]


def _fold_by_popping(
    body: Body, state: Any, stacks: list[Tensor], start: Tensor, stop: Tensor
) -> Any:
    """Run the loop so that each step pops its slices, packed into one row, off a TensorFlow list.

    The gradient of a pop is a push. That of an indexed read adds up a whole list at every step.
    """
    shapes = [stack.shape[1:] for stack in stacks]
    sizes = [shape.num_elements() for shape in shapes]
    packed = tf.concat([tf.reshape(stack, (stack.shape[0], -1)) for stack in stacks], axis=1)
    row, dtype = {"element_shape": [sum(sizes)]}, packed.dtype

    def step(i: Tensor, rows: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        rows, top = tf.raw_ops.TensorListPopBack(input_handle=rows, element_dtype=dtype, **row)
        slices = list(map(tf.reshape, tf.split(top, sizes), shapes))
        return i + 1, rows, body(i, slices, state)

    _, used, _ = tf.split(packed, [start, stop - start, -1])  # a slice's gradient is slow
    rows = tf.raw_ops.TensorListFromTensor(tensor=tf.reverse(used, [0]), **row)
    *_, state = tf.while_loop(lambda i, *_: i < stop, step, (start, rows, state))
    return state


def run_step(
    step: Callable[[Any], dict[str, Tensor]],
    variables: Sequence[Sequence[keras.Variable]],
    *args: Any,
) -> Any:
    """Run a step that assigns to `variables`, in the form that this backend's trainer expects."""
    if keras.backend.backend() != "jax":
        return step(*args)
    state, data = args
    mapping = zip(keras.tree.flatten(variables), keras.tree.flatten(state), strict=True)
    with keras.StatelessScope(list(mapping)) as scope:
        logs = step(data)
    return logs, tuple([scope.get_current_value(v) for v in group] for group in variables)


def strategy_scope(model: keras.Model) -> Any:
    """Return the strategy's scope that the model was made in, to make its other variables in."""
    if keras.backend.backend() == "tensorflow":
        return model.distribute_strategy.scope()
    return contextlib.nullcontext()


def has_strategy() -> bool:
    """Return whether a tf.distribute strategy is in scope, even one with a single replica."""
    return keras.backend.backend() == "tensorflow" and tf.distribute.has_strategy()


def safe_to_distribute(dataset: Any) -> Any:
    """Return a `tf.data.Dataset` whose distributed iterators can be dropped at any moment.

    TensorFlow's `MultiDeviceIterator` frees its dataset before it stops the thread that reads
    ahead, so dropping one during a read is a segmentation fault. Keras drops one at the start of
    every `fit`. A dataset that tf.data has rewritten is safe, because the thread owns the rewritten
    copy. This switches on the cheapest rewrite, since Keras switches the default ones off for
    arrays, and so do we.
    """
    options = tf.data.Options()
    options.experimental_optimization.noop_elimination = True
    return dataset.with_options(options)


def takes_any_shape() -> bool:
    """Return whether a step may be given batches of several shapes, as it may on CPUs and GPUs."""
    if not has_strategy():
        return True
    known = ("MirroredStrategy", "CollectiveAllReduceStrategy", "OneDeviceStrategy")
    return type(tf.distribute.get_strategy()).__name__ in known


def can_chain_steps() -> bool:
    """Return whether `steps_per_execution` may exceed 1. Keras's loop fails under a strategy."""
    return keras.backend.backend() == "tensorflow" and not has_strategy()


def replica_count() -> int:
    """Return the number of replicas of the strategy in scope, or 1 without one."""
    return tf.distribute.get_strategy().num_replicas_in_sync if has_strategy() else 1


def replica_sum(value: Tensor) -> Tensor:
    """Add up the replicas' parts of a value, inside a training step.

    Outside a step each replica has its own estimate of the whole value, so this averages them.
    """
    if replica_count() == 1:
        return value
    if not tf.distribute.in_cross_replica_context():
        return tf.distribute.get_replica_context().all_reduce("SUM", value)
    strategy = tf.distribute.get_strategy()
    if len(strategy.extended.worker_devices) == strategy.num_replicas_in_sync:
        return value  # this process drives them all, as on a TPU, whose `run` cannot be eager
    return strategy.reduce("MEAN", strategy.run(tf.identity, (value,)), None)
