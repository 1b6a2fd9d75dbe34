"""Where an export goes in a model repository: NAME/VERSION/."""

from pathlib import Path

from keras_boostres._utils import paths
from keras_boostres._utils.typing import PathLike


def version_folder(path: PathLike, format: str) -> Path | str:
    """`path` itself if its last part is a number, or else the next version inside it."""
    is_given = Path(path).name.isdecimal()
    model = paths.parent(path) if is_given else path
    versions = [name for name in paths.children(model) if name.isdecimal()]
    graphs = (paths.join(model, version, "saved_model.pb") for version in versions)
    if format == "onnx" and any(map(paths.exists, graphs)):
        raise ValueError(
            f"{model} holds SavedModels, and TensorFlow Serving would fail to load an ONNX file as "
            "their next version. Give it a folder of its own, or a path that ends in .onnx."
        )
    return (
        paths.join(path)
        if is_given
        else paths.join(path, str(max(map(int, versions), default=0) + 1))
    )
