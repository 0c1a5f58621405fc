"""Strips Markdown, LaTeX and typography from an answer."""

import re
import unicodedata

_TYPOGRAPHY = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{EM DASH}": "-",
        "\N{NON-BREAKING HYPHEN}": "-",
        "\N{MULTIPLICATION SIGN}": "x",
        "\N{GREEK SMALL LETTER MU}": "\N{MICRO SIGN}",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]|\\d+\N{FRACTION SLASH}\\d+")
_THIN_SEPARATOR = re.compile("(?<=\\d)[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\N{NO-BREAK SPACE}](?=\\d{3}\\b)")
# A dollar sign before a digit opens an amount, so it never closes maths.
_MATH_DELIMITERS = re.compile(r"(?<![\\\w])\$\$?([^$]*[^$\s\\])\$\$?(?!\d)|^\$\$?([^$]+)\$\$?$")
_BRACKET_DELIMITERS = re.compile(r"(?<!\\)\\[()\[\]]")
# With the ticks and cheers that chat models add.
_EMPHASIS = re.compile(
    r"(?<![\w)])\*\*|\*\*(?![\w(])|`|[\u2705\u2713\u2714\ufe0f\U0001f389\U0001f3af\U0001f44d\U0001f60a]"
)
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
    text = _EMPHASIS.sub("", " ".join(_THIN_SEPARATOR.sub(",", text).split())).strip("*_ ").removesuffix(".")
    text = _MATH_DELIMITERS.sub(lambda found: found[1] or found[2], text)
    return _BRACKET_DELIMITERS.sub("", text).removesuffix("$$").strip().removesuffix(".")


def as_latex(text: str) -> str:
    """Writes "x²" and "½" as LaTeX does."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{_spelled_out(found)}}}", _SUBSCRIPT.sub(_spelled_out, text))
    return _VULGAR_FRACTION.sub(
        lambda found: r"\frac{{{}}}{{{}}}".format(*_spelled_out(found).split("\N{FRACTION SLASH}")), text
    )


def plain(text: str) -> str:
    """The text as it would be typed on a keyboard."""
    text = as_latex(trim(text)).translate(_TYPOGRAPHY)
    if "\\" in text or "{" in text:
        for pattern, replacement in _LATEX_TO_TEXT:
            text = pattern.sub(replacement, text)
    return " ".join(text.split())


def _spelled_out(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0]).translate(_TYPOGRAPHY)
