"""What a model's task implies for its head."""

from keras_boostres._checks import check_integer


def output_layout(num_classes: int | None, num_outputs: int) -> tuple[int, str]:
    """The head's units and activation: classes, or with `num_classes=None` a regression."""
    check_integer("num_outputs", num_outputs)
    if num_classes is None:
        return num_outputs, "linear"
    if num_classes == 1 or num_outputs != 1:
        raise ValueError(
            "Pass at least 2 classes, or num_classes=None and `num_outputs` for regression. "
            f"Received: num_classes={num_classes}, num_outputs={num_outputs}."
        )
    check_integer("num_classes", num_classes, 2)
    return num_classes, "softmax"
