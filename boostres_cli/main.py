"""The entry point of the `boostres` command."""

import sys

import typer

from boostres_cli import early_exit, models, tables, tune, zoo

app = typer.Typer(
    help="Boosting for Keras 3.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(tables.app)
app.add_typer(models.app)
app.add_typer(early_exit.app)
app.add_typer(tune.app)
app.add_typer(zoo.app, name="zoo")


def main() -> None:
    try:
        app(prog_name="boostres")
    except (ValueError, OSError, FloatingPointError, ImportError) as error:  # they name the cause
        sys.exit(f"Error: {' '.join(str(error).split())}")
