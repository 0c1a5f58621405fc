"""Model-written reports, typeset as filings are: by position alone."""

from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

COLUMNS = (400, 470, 540)


def write_pdf(file, *pages, turned=False):
    """A page is a list of (x, y, text, alignment), in points from the top left; a size may follow."""
    with rc_context({"pdf.use14corefonts": True, "text.parse_math": False}), PdfPages(file) as pdf:
        for page in pages:
            figure = Figure(figsize=(11, 11), dpi=72)
            for x, y, text, alignment, *size in page:
                place, style = ((y, x), {"rotation": 90}) if turned else ((x, 792 - y), {})
                style |= {
                    "ha": alignment,
                    "size": size[0] if size else 9,
                    "rotation_mode": "anchor",
                    "weight": "medium",
                }
                figure.text(place[0] / 792, place[1] / 792, text, **style)
            pdf.savefig(figure)


def prose(y, *lines, x=50):
    return [(x, y + 11 * number, line, "left") for number, line in enumerate(lines)]


def row(y, label, *values, signs=False, indent=0):
    """Figures are flush right, with "$" at the column's other edge and ")" hanging past it."""
    cells = [(50 + indent, y, label, "left")]
    for right, value in zip(COLUMNS, values, strict=False):
        cells += [(right - 58, y, "$" * signs, "left"), (right, y, value.rstrip(")"), "right")]
        cells += [(right + 2, y, ")" * value.endswith(")"), "left")]
    return [cell for cell in cells if cell[2]]


def statement(company="Kiln Works", sales="12,480"):
    return [
        (300, 40, f"{company} Annual Report", "center", 14),
        *prose(
            70,
            f"{company} fires bricks and tiles at four plants, and sells them to builders throughout the north of",
            "England. Demand from builders rose in the year, and the company signed a long-",
            "term contract for $2.5 million with two large build-",
            "ers.",
        ),
        (440, 130, "Year ended December 31,", "center"),
        (50, 142, "(in thousands)", "left"),
        *((right - 29, 142, year, "center") for right, year in zip(COLUMNS, ("2023", "2022", "2021"), strict=True)),
        *row(154, "Revenue:"),
        *row(166, "Net sales", sales, "11,020", "9,875", signs=True, indent=8),
        *row(178, "Royalties" + "." * 70, "310", "", "95", indent=8),
        *row(190, "Loss on the disposal of kilns and"),
        *row(202, "other equipment", "(1,204)", "\u2014", "(88)", indent=8),
        *row(214, "", "11,586", "11,020", "9,882", signs=True),
        (541, 175, "2", "left", 6),
        *prose(240, "The notes are part of these statements."),
    ]
