"""Argument checks whose errors say what was received and what would work."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

MAX_DENSE_CELLS = 500_000_000  # a sparse matrix is made dense, and this takes 4 GB as float64


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Require one of `choices`, and suggest the nearest."""
    choices = list(choices)
    if value in choices:
        return
    nearest = difflib.get_close_matches(str(value), [str(c) for c in choices], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}.{hint}")


def check_keys(kind: str, keys: Iterable[str], known: Iterable[str]) -> None:
    """Require that every key is known. `kind` is what the error calls a key."""
    known = sorted(known)
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ValueError(
                f"Unknown {kind} {key!r}. Did you mean {nearest!r}? Known: {', '.join(known)}."
            )


def check_integer(name: str, value: Any, low: int = 1, high: float = math.inf) -> None:
    """Require an integer from `low` to `high`, both included."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and low <= value <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {span}. Received: {name}={value!r}.")


def check_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, ends: str = "()"
) -> None:
    """Require a number between `low` and `high`; a square bracket in `ends` admits that end."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if ends[0] == "[" else number > low
        below = number <= high if ends[1] == "]" else number < high
        if above and below:
            return
    raise ValueError(
        f"`{name}` must be a number in {ends[0]}{low}, {high}{ends[1]}. Received: {name}={value!r}."
    )
