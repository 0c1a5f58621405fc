"""A report's content, whose strings are all plain text, and writing it as HTML, Markdown, CSV and for the terminal."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from rlprm.errors import UserError, writing
from rlprm.files.tables import table_text
from rlprm.files.text import markdown_literal, printable
from rlprm.runs.storage import write_text

Style = Literal["percent", "points", "number", "signed", "count", "p"]

_FORMATS = {"percent": ".1f", "points": "+.1f", "number": ".2f", "signed": "+.2f", "count": ",.0f", "p": ".2g"}
_GROUPS_SHOWN = 4
_JINJA = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True)


@dataclass(frozen=True)
class Measure:
    """Shares are fractions, and are shown out of 100."""

    value: float | None
    style: Style = "number"
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        shown = self._shown(self.value) + "%" * (self.style == "percent")
        return f"{shown} ({' to '.join(map(self._shown, self.interval))})" if self.interval else shown

    def _shown(self, number: float) -> str:
        return format(number * (100 if self.style in ("percent", "points") else 1), _FORMATS[self.style])


class ReportTable(NamedTuple):
    name: str
    """Of its CSV file."""
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    """Each cell is text or a `Measure`."""

    def flat(self) -> tuple[list[str], list[list[Any]]]:
        """For programs: bare numbers, with the ends of intervals in columns of their own."""
        header: list[str] = []
        columns: list[Sequence[Any]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            header.append(name)
            columns.append([cell.value if isinstance(cell, Measure) else cell for cell in cells])
            if any(intervals := [cell.interval if isinstance(cell, Measure) else None for cell in cells]):
                header += [f"{name}: low", f"{name}: high"]
                columns += zip(*(interval or (None, None) for interval in intervals), strict=True)
        return header, [list(row) for row in zip(*columns, strict=True)]


class Chart(NamedTuple):
    name: str
    description: str
    figure: Figure


Viewer = dict[str, list[list[dict[str, Any]]]]
"""Under each caption, groups of rollouts as in rollouts.jsonl."""

Block = str | ReportTable | Chart | Viewer


class Document:
    """`sections` are by heading. An empty one is left out."""

    def __init__(self, title: str, finding: Iterable[str], sections: Mapping[str, Iterable[Block]]) -> None:
        self.title, self.finding = title, list(finding)
        self.sections = {heading: list(blocks) for heading, blocks in sections.items()}
        blocks = [*chain(*self.sections.values())]
        self.tables = [block for block in blocks if isinstance(block, ReportTable)]
        self.charts = [block for block in blocks if isinstance(block, Chart)]


def viewer(records: Iterable[dict[str, Any]], caption: Callable[[dict[str, Any]], str | None]) -> list[Block]:
    """The first groups under each caption, with the advantages that were recorded. A caption of None hides a record."""
    shown = {}
    for name, own in groupby(records, caption):
        if name is not None:
            groups = islice(groupby(own, itemgetter("group")), _GROUPS_SHOWN)
            shown[name] = [[{**each, "place": place} for place, each in enumerate(group)] for _, group in groups]
    return [shown] if shown else []


def write_report(document: Document, folder: Path) -> Path:
    """Returns the page."""
    images = {chart.name: _image(chart, "svg") for chart in document.charts}
    encoded = {name: b64encode(image).decode() for name, image in images.items()}
    files = {f"{name}.svg": image.decode() for name, image in images.items()}
    files |= {f"{table.name}.csv": table_text(*table.flat()) for table in document.tables}
    files["report.md"] = "\n\n".join(_markdown(document)) + "\n"
    files["report.html"] = _JINJA.get_template("page.html").render(document=document, images=encoded)
    with writing(folder, "Choose another --out."):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_text(folder / name, text.encode(errors="backslashreplace").decode())  # half a surrogate pair
    return folder / "report.html"


def write_chart(chart: Chart, file: Path) -> None:
    if (kind := file.suffix[1:].lower()) not in ("svg", "png", "pdf"):
        raise UserError(f"Cannot write the plot to {file}: its name must end in .svg, .png or .pdf.")
    with writing(file, "Choose another file for the plot."):
        file.write_bytes(_image(chart, kind))


def as_text(document: Document) -> str:
    """The finding, and the first table."""
    lines = list(map(printable, document.finding))
    for table in document.tables[:1]:
        rows = [[printable(str(cell)) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    return "\n".join(lines)


def _image(chart: Chart, kind: str) -> bytes:
    """The same results give the same SVG, so that a committed figure changes only when they do."""
    with BytesIO() as stream, matplotlib.rc_context({"svg.hashsalt": chart.name}):
        chart.figure.savefig(stream, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
        return stream.getvalue()


def _markdown(document: Document) -> Iterator[str]:
    """The viewer is for the page alone."""
    yield f"# {markdown_literal(document.title)}"
    yield from map(markdown_literal, document.finding)
    for heading, blocks in document.sections.items():
        if any(isinstance(block, ReportTable | Chart) for block in blocks):
            yield f"## {heading}"
        for block in blocks:
            if isinstance(block, str):
                yield markdown_literal(block)
            elif isinstance(block, Chart):
                yield f"![{markdown_literal(block.description)}]({block.name}.svg)"
            elif isinstance(block, ReportTable):
                rows = [block.header, ["---"] * len(block.header), *block.rows]
                yield "\n".join(f"| {' | '.join(markdown_literal(str(cell)) for cell in row)} |" for row in rows)
