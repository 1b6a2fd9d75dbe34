"""Writes api.md from the docstrings: python docs/make_api.py"""

import inspect
import re
from pathlib import Path

import keras_boostres as kb

PAGE = Path(__file__).with_name("api.md")
HEADING = "# API reference\n\nGenerated from the docstrings by `python docs/make_api.py`.\n"
# Keras and scikit-learn document these.
STANDARD = {"build", "call", "get_config", "from_config", "train_step", "test_step"}
HOOKS = {"as_inputs", "is_lists"}  # between this package's own classes


def signature(function):
    parameters = inspect.signature(function).parameters
    bare = [p.replace(annotation=p.empty) for name, p in parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def as_markdown(docstring):
    blocks = []
    for block in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = block.partition(":\n")
        body = inspect.cleandoc("\n" + body)
        if title == "Example":
            block = f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            block = f"**{title}**\n\n" + re.sub(r"(?m)^(\S[^:]*):", r"- `\1`:", body)
        elif title == "Returns":
            block = f"**Returns:** {body}"
        blocks.append(block)
    return "\n\n".join(blocks)


def own_methods(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        is_ours = method.__module__.startswith("keras_boostres") and method.__doc__
        if (
            is_ours
            and not name.startswith(("_", "compute_", "train_"))
            and name not in STANDARD | HOOKS
        ):
            yield name, method


def entries(module, prefix):
    yield f"## {prefix}"
    members = {name: getattr(module, name) for name in module.__all__}
    for name, member in members.items():
        is_shown_above = module is not kb and getattr(kb, name, None) is member
        if inspect.ismodule(member) or is_shown_above:
            continue
        is_class = inspect.isclass(member)
        yield f"### {prefix}.{name}"
        yield f"`{name}{signature(member.__init__ if is_class else member)}`"
        yield as_markdown(inspect.getdoc(member))
        for method_name, method in own_methods(member) if is_class else []:
            yield f"#### `.{method_name}{signature(method)}`"
            yield as_markdown(inspect.getdoc(method))
    for name, member in members.items():
        if inspect.ismodule(member):
            yield from entries(member, f"{prefix}.{name}")


def page():
    return HEADING + "\n" + "\n\n".join(entries(kb, "kb")) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
