"""Strips Markdown, LaTeX and typography from an answer."""

import re

_TYPOGRAPHY = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{EM DASH}": "-",
        "\N{NON-BREAKING HYPHEN}": "-",
        "\N{MULTIPLICATION SIGN}": "x",
        "\N{FULLWIDTH PERCENT SIGN}": "%",
        "\N{GREEK SMALL LETTER MU}": "\N{MICRO SIGN}",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)
# A dollar sign before a digit opens an amount, so it never closes maths.
_MATH_DELIMITERS = re.compile(r"(?<![\\\w])\$\$?([^$]*[^$\s\\])\$\$?(?!\d)|^\$\$?([^$]+)\$\$?$")
_BRACKET_DELIMITERS = re.compile(r"(?<!\\)\\[()\[\]]")
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`")
_LATEX_TO_TEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1"),
        (r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r" \1/\2"),
        (r"\\[dt]?frac(\d)(\d)", r" \1/\2"),
        (r"\^\{?\\circ\}? ?", "\N{DEGREE SIGN}"),
        (r"\^\{(-?\d+)\}", r"^\1"),
        (r"\{,\}", ","),
        (r"(?<=\d)\\,(?=\d{3})|\\!|\\left|\\right", ""),
        (r"\\[,;: ]", " "),
        (r"\\([$%&])", r"\1"),
        (r"\\times|\\cdot", "x"),
        (r"\\approx", "\N{ALMOST EQUAL TO}"),
    ]
]


def trim(text: str) -> str:
    """Drops emphasis, maths delimiters and a closing full stop, and leaves the LaTeX between them intact."""
    text = _BOLD.sub("", " ".join(text.split())).strip("*_ ").removesuffix(".")
    text = _MATH_DELIMITERS.sub(lambda found: found[1] or found[2], text)
    return _BRACKET_DELIMITERS.sub("", text).strip()


def plain(text: str) -> str:
    """The text as it would be typed on a keyboard."""
    text = trim(text).translate(_TYPOGRAPHY)
    if "\\" in text or "{" in text:
        for pattern, replacement in _LATEX_TO_TEXT:
            text = pattern.sub(replacement, text)
    return " ".join(text.split())
