"""Self-contained HTML pages. Whatever is not `Html` is escaped, so users' text stays text."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from efficientdet.common.console import printable
from efficientdet.common.files import write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_IMAGE_SIDE = 1400
# The browser itself refuses scripts and every request, whatever the page holds.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PLOT_STYLE = {
    "svg.fonttype": "none",  # the browser sets the text, so any script works
    "svg.hashsalt": "efficientdet",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Html(str):
    """Markup that is safe to put in a page as it is."""


def escape(content: object) -> Html:
    return content if isinstance(content, Html) else Html(html.escape(printable(str(content))))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`; an attribute that is None is left out."""
    given = {key.rstrip("_"): value for key, value in attributes.items() if value is not None}
    opening = "".join([name, *(f' {key}="{escape(str(value))}"' for key, value in given.items())])
    return Html(f"<{opening}>{''.join(map(escape, children))}</{name}>")


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def paragraph(*children: object) -> Html:
    return tag("p", *children)


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))


def table(header: Sequence[object], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Html:
    """The first `text_columns` are set to the left, and the rest, being numbers, to the right."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        return tag("tr", *(tag(kind, c, class_="text" if n < text_columns else None) for n, c in enumerate(cells)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), class_="scroll")


def bar(share: float, text: object) -> Html:
    """A number with a bar behind it, for a table's cell. `share` is from 0 to 1."""
    return tag("span", text, class_="bar", style=f"--share:{min(max(share, 0), 1):.1%}")


def image_figure(image: Image.Image, caption: object) -> Html:
    small = image.convert("RGB")
    small.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80, subsampling=0)
    return _figure("image/jpeg", encoded.getvalue(), caption)


def plot(draw: Callable[["Axes"], object], caption: object, size: tuple[float, float] = (5.0, 3.4)) -> Html:
    """What `draw` puts on a pair of matplotlib axes. `size` is in inches."""
    import matplotlib.style
    from matplotlib.figure import Figure

    encoded = io.BytesIO()
    with matplotlib.style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(encoded, format="svg", metadata={"Date": None, "Creator": None})
    return _figure("image/svg+xml", encoded.getvalue(), caption)


def gallery(figures: Iterable[Html], least_width: int = 420) -> Html:
    """Figures side by side, as many as fit at `least_width` pixels each."""
    return tag("div", *figures, class_="gallery", style=f"--least:{least_width}px")


def write_page(path: Path, title: str, *body: object) -> None:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    write_text(
        path,
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"{tag('title', title)}<style>{style}</style></head>\n{tag('body', tag('h1', title), *body)}</html>\n",
    )


def _figure(media_type: str, content: bytes, caption: object) -> Html:
    source = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return tag("figure", Html(f'<img alt="" src="{source}">'), tag("figcaption", caption))
