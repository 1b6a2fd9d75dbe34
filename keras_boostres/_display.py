"""How summaries and reports are shown."""

import math
import sys


def is_in_notebook() -> bool:
    """Return whether IPython will render a returned summary, so that printing would repeat it."""
    return bool(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)())


def format_number(number: float) -> str:
    """Return a number as a table shows it: whole, or with four significant digits."""
    if math.isnan(number):
        return "none"
    return f"{number + 0:,.0f}" if number % 1 == 0 or abs(number) >= 1000 else f"{number:.4g}"
