"""The parts of one self-contained HTML page."""

import html
import io
import string
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from keras_boostres._display import format_number
from keras_boostres._io.files import staged
from keras_boostres._typing import PathLike

_TEMPLATE = Path(__file__).with_name("report.html")


def write_page(
    path: PathLike, title: str, sections: Mapping[str, Iterable[str]], footer: str
) -> None:
    """Empty sections are left out."""
    contents = {heading: "\n".join(parts) for heading, parts in sections.items()}
    body = "\n".join(f"<h2>{h}</h2>\n<section>\n{c}\n</section>" for h, c in contents.items() if c)
    template = string.Template(_TEMPLATE.read_text("utf-8"))
    page = template.substitute(title=html.escape(title), sections=body, footer=footer)
    with staged(path) as scratch:
        scratch.write_text(page, "utf-8")


def figure(caption: str, draw: Callable[..., Any], *, wide: bool = False) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    drawn, svg = Figure((11, 5) if wide else (5.5, 3.8), layout="constrained"), io.StringIO()
    # Text is left to the browser, whose fonts have the letters that matplotlib's lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(ax=drawn.subplots())
        drawn.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    drawing = svg.getvalue()[svg.getvalue().index("<svg") :]
    opening = '<figure class="wide">' if wide else "<figure>"
    return f"{opening}{drawing}<figcaption>{html.escape(caption)}</figcaption></figure>"


def table(caption: str, headings: list[str], rows: Any) -> str:
    lines = ["".join(f'<th scope="col">{heading}</th>' for heading in headings)] * bool(headings)
    for name, *numbers in rows:
        cells = "".join(f"<td>{format_number(number)}</td>" for number in numbers)
        lines.append(f'<th scope="row">{html.escape(name)}</th>{cells}')
    return f"<table><caption>{caption}</caption><tr>{'</tr><tr>'.join(lines)}</tr></table>"
