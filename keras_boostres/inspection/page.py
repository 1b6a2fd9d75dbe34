"""The parts of one self-contained HTML page."""

import html
import io
import string
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_boostres._display import format_number
from keras_boostres._io.files import staged
from keras_boostres._typing import PathLike

_TEMPLATE = Path(__file__).with_name("report.html")


def write_page(
    path: PathLike, title: str, sections: Mapping[str, Iterable[str]], footer: str
) -> None:
    """Write the page atomically, with a heading for each section that has any parts."""
    contents = {heading: "\n".join(parts) for heading, parts in sections.items()}
    body = "\n".join(f"<h2>{h}</h2>\n<section>\n{c}\n</section>" for h, c in contents.items() if c)
    template = string.Template(_TEMPLATE.read_text("utf-8"))
    page = template.substitute(title=html.escape(title), sections=body, footer=footer)
    with staged(path) as scratch:
        scratch.write_text(page, "utf-8")


def figure(caption: str, draw: Callable[..., Any], *, wide: bool = False) -> str:
    """Return, as inline SVG with a caption, what `draw(ax=...)` draws."""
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


def table(caption: str, headings: list[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a table of texts and numbers. The first cell of each row is its heading."""
    lines = ["".join(f'<th scope="col">{_cell(heading)}</th>' for heading in headings)]
    for first, *others in rows:
        cells = "".join(f"<td>{_cell(each)}</td>" for each in others)
        lines.append(f'<th scope="row">{_cell(first)}</th>{cells}')
    return f"<table><caption>{_cell(caption)}</caption><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _cell(value: Any) -> str:
    return html.escape(value) if isinstance(value, str) else format_number(value)
