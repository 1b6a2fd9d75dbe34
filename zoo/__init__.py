"""Experiment recipes, installed as `boostres_recipes`."""

from pathlib import Path


def paths() -> dict[str, Path]:
    """Each shipped recipe's file, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
