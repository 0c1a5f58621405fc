"""A calculator for text that a policy wrote, as a tool and as a check on the equations in a step."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from functools import partial
from itertools import pairwise, product

from rlprm.arithmetic import decimal_places, evaluate, format_number, parse_expression, rounds_to, to_decimal

_MAX_CHARACTERS = 400
# A fixed precision and a ceiling on exponents bound the time of each operation, so the length bounds the whole.
_CONTEXT = Context(prec=60, Emax=40, Emin=-40, rounding=ROUND_HALF_UP)
DECIMALS, _SIGNIFICANT_DIGITS = 5, 4
_CHECKED_DECIMALS = 2
"""A result is right if it is so to this many decimals, or to all that it shows."""
_agree = partial(rounds_to, slack=Decimal("0.5e-5"))  # The calculator has rounded already.

# Markdown, LaTeX and prose, into the calculator's notation.
_SPELLINGS = {
    r"(?<=[\d)])\s?\*\*\s?(?=[\d(-])": "^",
    r"\\[\])]\s*\\[\[(]": "; ",
    r"^\s*(?:[-*•]|\d+[.)]) +|\*\*|\\left|\\right|\\[,!()\[\]]|\\?[$€£]|&(?==)": "",
    r"\\times|\\cdot\b|[\N{MULTIPLICATION SIGN}·]|(?<=[\d)%]) ?[xX] ?(?=[\d(]|\.\d)": " * ",
    r"\\div|÷": " / ",
    r"(?<![\d.])(\d+) and (\d/\d+)": r"\1 \2",
    r"[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"\\%|(?<=\d) ?(?:%|per ?cent\b)": "%",
    r"\{,\}": ",",
    r"(?<=\d) ?\\[dt]?frac": r" \\mixed",  # a mixed number or a product: it is left unread
    r"\\[dt]?frac\{([\d.,]+)\}\{([\d.,]+)\}": r"(\1 / \2)",
    r"\\[dt]?frac\{([^{}]+)\}\{([^{}]+)\}": r"((\1) / (\2))",
    r"\^\{([^{}]+)\}": r"^(\1)",
    r"\\(?:boxed|text)\{([^{}]*)\}": r"\1",
    r"(?<=[\d)])\(": " * (",
}
_RUN = re.compile(r"(?:\b(?:abs|exp|ln|sqrt)(?=\()|\b(?:max|min)\([-\d., ]+\)|[-+*/^()\[\]%\d \t]|[.,](?=\d))+")
_NUMBER = re.compile(r"(-?[\d,]*\.?\d+)%?")
# What stands beside a run of arithmetic that is only part of a side: algebra, or an operator in words.
_GOES_BACK = re.compile(
    r"(?:[^\s,:;]|\d:|(?:\\[a-z]+|[^\w\s,:;.!?]|[\d%)] of|\b(?:[b-z]|times|plus|minus|over|twice|half|than"
    r"|mod|log|sin|cos|tan|(?:multiplied|divided) by|(?:half|thirds?|quarters?|root|square) of"
    r"|(?:on|in|from|for) (?:day|week|month|quarter|year)s?))\s+)\Z",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"[^\s,;.?]|\.[.\\]| *(?:[^\w\s,;.?]|(?:[b-z]|times|plus|minus|of|and \(?\d+/\d+|remainder|mod|pi"
    r"|(?:years?|hours?|minutes?|feet|ft),? (?:and )?\d+)\b)",
    re.IGNORECASE,
)
_SCALE = re.compile(
    r"\b(?:cents?|percent\w*|bps|basis points?|hundreds?|thousands?|[mb]illions?|trillions?|k[gm]|lit(?:er|re)s?)\b",
    re.IGNORECASE,
)
_POWERS_OF_SCALES = (-9, -6, -3, -2, 2, 3, 6, 9)
_ROUNDING = re.compile(r"\b(?:remain(?:der|ing)|left over|full|whole|round\w*|about|approx\w*)\b", re.IGNORECASE)
_PERIOD = re.compile(r"(?:19|20)\d\d(?: ?[-+/] ?(?:19|20)|[-/])\d\d")  # as in "Growth 2018-19 = 5%"


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers joined by + - * / ^ and brackets.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"longer than {_MAX_CHARACTERS} characters")
    try:
        with localcontext(_CONTEXT):
            match tree := parse_expression(expression):
                case ast.Compare(lesser, [ast.Lt()], [greater]) | ast.Compare(greater, [ast.Gt()], [lesser]):
                    return "yes" if evaluate(lesser) < evaluate(greater) else "no"
            value = evaluate(tree)
            return format_number(value and round(value, max(DECIMALS, _SIGNIFICANT_DIGITS - 1 - value.adjusted())))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except (ArithmeticError, TypeError):
        raise ValueError("the result is undefined or too large") from None


def is_calculation(expression: str) -> bool:
    """Whether it does anything, as opposed to restating one number or being unreadable."""
    try:
        nodes = ast.walk(parse_expression(expression)) if len(expression) <= _MAX_CHARACTERS else ()
    except ValueError:
        return False
    return any(isinstance(node, ast.BinOp | ast.Call | ast.Compare) for node in nodes)


def check_equations(step: str) -> Iterator[str]:
    """A sentence on each equation whose two sides can be read whole.

    A false alarm teaches against right steps, so one is wrong only if no usual reading of its notation makes it hold.
    """
    step = _in_plain_notation(step)
    return filter(None, (_check(left, right, step) for left, right in _sides(step)))


def equations(step: str) -> list[tuple[str, str]]:
    """Each calculation that comes to one number, and that number without any percent sign or scale."""
    sides = _sides(_in_plain_notation(re.sub(r"(?<=\d) (?:thousand|[mb]illion)\b", "", step)))
    return [(left, number[1]) for left, right in sides if (number := _NUMBER.fullmatch(right))]


def _in_plain_notation(step: str) -> str:
    for pattern, plain in _SPELLINGS.items():
        step = re.sub(pattern, plain, step, flags=re.MULTILINE)
    return step


def _sides(step: str) -> Iterator[tuple[str, str]]:
    for before, after in pairwise(map(str.strip, step.split("="))):
        if is_calculation(left := _last_expression(before)):
            yield left, _first_expression(after)


def _last_expression(text: str) -> str:
    expression = next((run[0].strip() for run in _RUN.finditer(text) if run.end() == len(text)), "")
    lead = text.removesuffix(expression)
    is_operator = expression.startswith(("+", "- ")) or (expression.startswith("-") and re.search(r"\d \w+ \Z", lead))
    is_label = lead and _PERIOD.fullmatch(expression)
    return "" if is_operator or is_label or _GOES_BACK.search(lead) else " ".join(expression.split())


def _first_expression(text: str) -> str:
    expression = run[0].rstrip() if (run := _RUN.match(text)) else ""
    if expression.endswith(" ("):  # a remark follows
        return "" if "mod" in text else expression.removesuffix(" (")
    return "" if _GOES_ON.match(text, len(expression)) else " ".join(expression.split())


def _check(left: str, right: str, step: str) -> str | None:
    exact, written = _readings(left), _readings(right)
    if not exact or not written:
        return f"{left} cannot be calculated." if written and re.search(r"/ ?0(?![\d.^])", left) else None
    if number := _NUMBER.fullmatch(right):
        written = [to_decimal(number[1])]
        if right.endswith("%"):
            hundredfold = _readings(f"({left}) * 100")
            exact = [*exact, *hundredfold] if re.search(r"\* ?100\b(?!%)", left) else [*hundredfold, *exact]
    pairs, decimals = list(product(exact, written)), max(_CHECKED_DECIMALS, decimal_places(written[0]))
    if any(_agree(value, shown, decimals) for value, shown in pairs):
        return f"{left} = {right} is right."
    if number:
        for value, shown in pairs:
            if len(shown.as_tuple().digits) > 1 and _agree(value, shown, decimal_places(shown)):
                return f"{left} is {_shown(value, decimals)}, which rounds to {right}."
    elif (first := _NUMBER.match(right)) and _check(left, first[0], step) == f"{left} = {first[0]} is right.":
        return None  # a running total, as in "2 + 3 = 5 * 2 = 10"
    if any(_is_loose(value, shown, step) for value, shown in pairs):
        return None
    return f"{left} is {_shown(exact[0], decimals)}, not {right}."


def _readings(expression: str) -> list[Decimal]:
    """Its values. "(8)" may be an accountant's -8, and "3 / 1/4" may divide by a quarter.

    "8%" may be 8 points, and "200 + 8%" may add 8% of 200.
    """
    negated = re.sub(r"\(([\d,.]+%?)\)", r"(-\1)", expression)
    marked_up = re.sub(r"^([\d,.]+) ?([-+] ?[\d.]+%)$", r"\1 * (1 \2)", expression)
    texts = [expression, negated, marked_up, re.sub(r"/ ?([\d.]+ ?/ ?[\d.]+)", r"/ (\1)", expression)]
    values = []
    for text in dict.fromkeys([*texts, *(text.replace("%", "") for text in texts)]):
        with suppress(ValueError):
            values.append(Decimal(calculator(text)))
    return values


def _is_loose(value: Decimal, shown: Decimal, step: str) -> bool:
    """Whether decimals are cut off, or the step speaks of rounding or of another unit that accounts for the gap."""
    decimals = decimal_places(shown)
    is_near = abs(value - shown).scaleb(decimals) < 1
    if is_near and ((decimals and abs(shown) < abs(value)) or _ROUNDING.search(step)):
        return True
    in_other_units = (_agree(value.scaleb(power), shown, decimals) for power in _POWERS_OF_SCALES)
    return bool(shown and _SCALE.search(step)) and any(in_other_units)


def _shown(value: Decimal, decimals: int) -> str:
    return format_number(Decimal(f"{value:.{decimals}f}"))
