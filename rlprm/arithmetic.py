"""Decimal arithmetic on numbers as people write them. Text is parsed, and never evaluated as Python."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal

GROUPED = r"\d{1,3}(?:,\d{3})+"
"""The pattern of digits with commas between their thousands."""
INTEGER = rf"(?:{GROUPED}(?!\d)|\d+)"
NUMBER = rf"(?:{INTEGER}(?:\.\d+)?|(?<![\w.])\.\d+)"
"""The pattern of an unsigned number in running text."""
CONSTANT = re.compile(r"\d|10+")
"""A number that a calculation may use without having been given it."""
THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")

SYMBOLS, COMMUTATIVE = ("+", "-", "*", "/"), ("+", "*")
KEYBOARD_SYMBOLS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}", "*/-")

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}
_SYMBOL_OF = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "abs": abs,
    "exp": Decimal.exp,
    "ln": Decimal.ln,
    "max": lambda *numbers: max(numbers),
    "min": lambda *numbers: min(numbers),
    "sqrt": Decimal.sqrt,
}
_OPERAND = re.compile(rf"({INTEGER}(?:\.\d*)?|\.\d+)\s?(%?)", re.ASCII)
_TOKEN = re.compile(rf"\s*(?:\$?{_OPERAND.pattern}|({'|'.join(_FUNCTIONS)}|\*\*|[-+*/^(),<>]))", re.ASCII)


def format_number(number: float | Decimal) -> str:
    """Plain digits, with no exponent, trailing zeros or negative zero."""
    text = f"{Decimal(str(number)):f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def to_decimal(text: str) -> Decimal:
    """Reads "1,200.50" or "15%"."""
    return Decimal(text.replace(",", "").replace("%", "e-2"))


def numbers_in(text: str) -> list[Decimal]:
    """Without their signs, since a minus may be an operator. A percentage also counts as its fraction."""
    found = [(to_decimal(digits), percent) for digits, percent in _OPERAND.findall(text)]
    return [number for number, _ in found] + [number.scaleb(-2) for number, percent in found if percent]


def decimal_places(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


def rounded(value: Decimal, decimals: int) -> Decimal:
    """Half up, as people round. Raises ArithmeticError for a value too long to keep that many decimals."""
    return value.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def rounds_to(exact: Decimal, written: Decimal, decimals: int | None = None, slack: Decimal = Decimal(0)) -> bool:
    """Whether `written` is right to so many decimals, by default those that it shows. A tie may go either way."""
    decimals = decimal_places(written) if decimals is None else decimals
    return abs(written - exact) <= Decimal("0.5").scaleb(-decimals) + slack


def operate(left: Decimal, symbol: str, right: Decimal) -> Decimal:
    return _OPERATORS[symbol](left, right)


def parse_expression(expression: str) -> ast.expr:
    """A tree whose numbers are text, which keeps their digits exact. Raises ValueError with a short reason."""
    text = expression.translate(KEYBOARD_SYMBOLS).replace("[", "(").replace("]", ")").strip()
    if re.search("max|min", text) and re.search(r"\d,\d{3}(?!\d)", text):
        raise ValueError("a comma could be two things; put a space after it")
    tokens, position = [], 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"cannot read '{text[position:].strip()[:12]}'")
        tokens.append(token)
        position = token.end()
    # Python's parser sees each number as its token's index.
    source = " ".join(token[3] or str(index) for index, token in enumerate(tokens))
    try:
        tree = ast.parse(source.replace("^", "**"), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):  # the last two are how the parser refuses deep nesting
        raise ValueError("not a whole expression") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            node.value = "".join(tokens[node.value].group(1, 2))
    return tree


def evaluate(tree: ast.expr, calculate: Callable[[Decimal, str, Decimal], Decimal] = operate) -> Decimal:
    """Each operation goes through `calculate`, which may round it or write it down."""
    match tree:
        case ast.Constant(str(number)):
            return +to_decimal(number)  # the plus applies the decimal context's limits
        case ast.UnaryOp(ast.USub(), ast.BinOp() as operand):
            return calculate(evaluate(operand, calculate), "*", Decimal(-1))
        case ast.UnaryOp(sign, operand):
            value = evaluate(operand, calculate)
            return -value if isinstance(sign, ast.USub) else value
        case ast.BinOp(left, symbol, right):
            return calculate(evaluate(left, calculate), _SYMBOL_OF[type(symbol)], evaluate(right, calculate))
        case ast.Call(ast.Name(name), [_, *_] as arguments, []):
            return _FUNCTIONS[name](*(evaluate(argument, calculate) for argument in arguments))
    raise ValueError("not a whole expression")
