"""`boostres zoo`: image recipes and shipped weights."""

import ast
import re
import statistics
import tomllib
from typing import Annotated, Any

import boostres_recipes
import typer

from boostres_cli import runtime

app = typer.Typer(help="Train image models from recipes.", no_args_is_help=True)


@app.command("list")
def list_recipes() -> None:
    """List the recipes that ship with the package."""
    recipes = boostres_recipes.paths()
    width = max(map(len, recipes)) + 2
    for name, path in recipes.items():
        print(f"{name:<{width}}{tomllib.loads(path.read_text())['description']}")


@app.command()
def run(
    recipe: Annotated[str, typer.Argument(help="A name from `zoo list`, or a TOML file.")],
    data: Annotated[
        str | None,
        typer.Option(help="Parquet files, class folders or a tensorflow-datasets name."),
    ] = None,
    data_dir: Annotated[
        str | None, typer.Option(help="Where tensorflow-datasets keeps its sets.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model of the zoo, in place of the recipe's.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Epochs, in place of the recipe's.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="TABLE.KEY=VALUE",
            help="Change a setting of the recipe, as in data.size=128. May be repeated.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 1,
    out: Annotated[str, typer.Option(help="Runs go in OUT/RECIPE/MODEL/seed-N.")] = "runs",
    export: Annotated[
        str | None, typer.Option(help="Export the first seed's model, as in saved_models/NAME.")
    ] = None,
    strategy: runtime.StrategyOption = "auto",
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a recipe. Run it again to resume after an interruption."""
    overrides = {
        "model": _given(name=model),
        "data": _given(source=data, data_dir=data_dir),
        "training": _given(epochs=epochs, precision=precision),
    }
    for table, key, value in map(_parse_setting, settings or ()):
        overrides[table][key] = value
    with runtime.training(strategy):
        import keras_boostres as kb
        from keras_boostres._io import paths

        chosen = kb.experiments.read_recipe(recipe, **overrides)
        folders = {
            each: paths.join(out, chosen.name, chosen.model["name"], f"seed-{each}")
            for each in range(seed, seed + seeds)
        }
        results = [
            kb.experiments.run_recipe(
                chosen, folder, seed=each, export=export if each == seed else None
            )
            for each, folder in folders.items()
        ]

    for split, classes in results[0]["accuracy_by_class"].items():
        values = [result["accuracy"][split] for result in results]
        spread = f" ± {statistics.stdev(values):.4f} over {seeds} seeds" if seeds > 1 else ""
        intervals = (result["accuracy_interval"][split] for result in results)
        low, high = map(statistics.mean, zip(*intervals, strict=True))
        interval = f"95% interval: {low:.3f} to {high:.3f}"
        print(f"{split} accuracy: {statistics.mean(values):.4f}{spread} ({interval})")
        width = max(map(len, classes))
        for name, first in classes.items():
            scores = [result["accuracy_by_class"][split].get(name) for result in results]
            mean = statistics.mean(score["accuracy"] for score in scores if score)
            print(f"  {name:<{width}}  {mean:.4f} of {first['images']} images")
    print(f"results: {paths.parent(folders[seed])}")
    print(f"model: {paths.join(folders[seed], 'model.keras')}")
    if export is not None:
        print(f"export: {results[0]['export']}")


@app.command()
def export(
    folder: Annotated[str, typer.Argument(help="A model repository.")] = "saved_models",
) -> None:
    """Export every model that ships with CIFAR-10 weights, into FOLDER/NAME/VERSION."""
    with runtime.library():
        import keras_boostres as kb
        from keras_boostres._io import paths
        from keras_boostres.zoo.pretrained import shipped_files

        models = [kb.zoo.create(name, weights="cifar10") for name in shipped_files("cifar10")]
        written = [kb.export(model, paths.join(folder, model.name)) for model in models]
    print(*written, sep="\n")


def _parse_setting(setting: str) -> tuple[str, str, Any]:
    """Return the table, the key and the value of a `--set`. What is no literal is text."""
    match = re.fullmatch(r"\s*(model|data|training)\.(\w+)\s*=\s*(.*)", setting)
    if match is None:
        raise ValueError(
            "--set takes TABLE.KEY=VALUE, such as training.learning_rate=3e-4, and the tables are "
            f"model, data and training. Received: {setting!r}."
        )
    table, key, text = match.groups()
    if key in ("name", "source", "data_dir"):  # a folder may be named 2024
        return table, key, text.strip("\"'")
    try:
        return table, key, ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (SyntaxError, ValueError):
        return table, key, text


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
