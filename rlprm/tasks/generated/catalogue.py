"""The table rows, rules and formulas of data/DOMAIN/formulas.toml."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from typing import Any, Literal

from rlprm.files.bundled import BUNDLED

DOMAINS = ("finance", "medicine", "maths")

Scale = tuple[Decimal, ...]
"""The values that something may take in a problem with small figures."""


@dataclass(frozen=True)
class Item:
    """A table row."""

    name: str
    sector: str
    scale: Scale
    size: tuple[float, float]
    """The range of realistic figures, or of their share of the row `share_of`."""
    share_of: str | None
    confusers: tuple[str, ...]


@dataclass(frozen=True)
class Operand:
    name: str
    kind: Literal["item", "quantity", "rule", "constant"]
    scale: Scale
    """For a rule or a constant, just its value."""
    lag: int = 0
    """How many years before the asked one an item is read."""


@dataclass(frozen=True)
class Quantity:
    """What one step computes."""

    name: str
    left: Operand
    symbol: str
    right: Operand
    scale: Scale

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.left, self.right


@dataclass(frozen=True)
class Formula:
    """A quantity that can be asked for, as the steps that lead to it."""

    id: str
    steps: tuple[Quantity, ...]
    domain: str

    @property
    def catalogue(self) -> "Catalogue":
        return load_catalogue(self.domain)

    @property
    def target(self) -> Quantity:
        return self.steps[-1]

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """The figures that are read from the table."""
        return tuple(dict.fromkeys(each for step in self.steps for each in step.operands if each.kind == "item"))

    @cached_property
    def years(self) -> int:
        return 1 + max(operand.lag for operand in self.inputs)


@dataclass(frozen=True)
class Catalogue:
    items: Mapping[str, Item]
    rules: Mapping[str, Decimal]
    quantities: Mapping[str, Quantity]
    formulas: Mapping[str, Formula]
    amounts: Scale
    """The default scale."""
    wordings: tuple[str, ...]
    invented: tuple[list[str], list[str]]
    """Prefixes and nouns from which a planted mistake makes up a name."""

    @cached_property
    def spellings(self) -> Mapping[str, str]:
        """Every name, by its lower-case form."""
        return {name.lower(): name for name in (*self.items, *self.rules, *self.quantities)}


def slug(name: str) -> str:
    """The id of a name's formula and of its knowledge-base entry."""
    return re.sub(r"\W+", "_", name.lower())


@cache
def load_catalogue(domain: str) -> Catalogue:
    text = (BUNDLED / "data" / domain / "formulas.toml").read_text(encoding="utf-8")
    data = tomllib.loads(text, parse_float=Decimal)
    rules = {name: Decimal(value) for name, value in data["rules"].items()}
    items: dict[str, Item] = {}
    quantities: dict[str, Quantity] = {}
    formulas: dict[str, Formula] = {}

    def scale_of(fields: Mapping[str, Any]) -> Scale:
        return tuple(map(Decimal, data["scales"][fields.get("scale", "amount")]))

    def operand(name: str) -> Operand:
        if name.isdigit():
            return Operand(name, "constant", (Decimal(name),))
        if name in rules:
            return Operand(name, "rule", (rules[name],))
        if name in quantities:
            return Operand(name, "quantity", quantities[name].scale)
        item = items[name.removeprefix("prior ")]
        return Operand(item.name, "item", item.scale, lag=int(name != item.name))

    for sector, rows in data["items"].items():
        for name, fields in rows.items():
            low, high = map(float, fields["size"])
            items[name] = Item(name, sector, scale_of(fields), (low, high), fields.get("of"), tuple(fields["near"]))

    for name, fields in data["quantities"].items():
        left, symbol, right = re.split(r" ([-+*/]) ", fields["is"])
        quantities[name] = Quantity(name, operand(left), symbol, operand(right), scale_of(fields))
        steps = tuple(dict.fromkeys(_derivation(quantities[name], quantities)))
        if len(steps) > 1 and fields.get("asked", True):
            formulas[slug(name)] = Formula(slug(name), steps, domain)

    invented = data["invented"]["prefixes"], data["invented"]["nouns"]
    return Catalogue(items, rules, quantities, formulas, scale_of({}), tuple(data["wordings"]), invented)


def _derivation(quantity: Quantity, quantities: Mapping[str, Quantity]) -> Iterator[Quantity]:
    for operand in quantity.operands:
        if operand.kind == "quantity":
            yield from _derivation(quantities[operand.name], quantities)
    yield quantity
