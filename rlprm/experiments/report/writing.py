"""A document as one HTML page, as Markdown with its figures, as CSV files, and as text for the terminal."""

from base64 import b64encode
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from rlprm.errors import UserError
from rlprm.experiments.report.document import Chart, Document, Measure, Table
from rlprm.files.tables import table_text
from rlprm.files.text import markdown_literal, printable
from rlprm.runs.atomic import write_text


def write_report(document: Document, folder: Path) -> Path:
    """Returns the page."""
    images = {chart.name: _image(chart, "svg") for chart in document.charts}
    files = {f"{name}.svg": image.decode() for name, image in images.items()}
    files |= {f"{table.name}.csv": table_text(*table.flat()) for table in document.tables}
    files |= {"report.md": "\n\n".join(_markdown(document)) + "\n", "report.html": _page(document, images)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_text(folder / name, text.encode(errors="backslashreplace").decode())  # half a surrogate pair
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    return folder / "report.html"


def write_chart(chart: Chart, file: Path) -> None:
    if (kind := file.suffix[1:].lower()) not in ("svg", "png", "pdf"):
        raise UserError(f"--figure {file} must end in .svg, .png or .pdf.")
    try:
        file.write_bytes(_image(chart, kind))
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another --figure.") from None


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


def _page(document: Document, images: dict[str, bytes]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.tests.update(
        table=lambda block: isinstance(block, Table),
        chart=lambda block: isinstance(block, Chart),
        measure=lambda cell: isinstance(cell, Measure),
    )
    encoded = {name: b64encode(image).decode() for name, image in images.items()}
    return templates.get_template("page.html").render(document=document, images=encoded)


def _markdown(document: Document) -> Iterator[str]:
    """The viewer is for the page alone."""
    yield f"# {markdown_literal(document.title)}"
    yield from map(markdown_literal, document.finding)
    for heading, blocks in document.sections.items():
        if any(isinstance(block, Table | Chart) for block in blocks):
            yield f"## {heading}"
            yield from (_markdown_block(block) for block in blocks if isinstance(block, str | Table | Chart))


def _markdown_block(block: str | Table | Chart) -> str:
    if isinstance(block, Chart):
        return f"![{markdown_literal(block.description)}]({block.name}.svg)"
    if isinstance(block, str):
        return markdown_literal(block)
    rows = [block.header, ["---"] * len(block.header), *block.rows]
    return "\n".join(f"| {' | '.join(markdown_literal(str(cell)) for cell in row)} |" for row in rows)
