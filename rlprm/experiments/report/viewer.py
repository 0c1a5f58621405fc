"""Choosing the rollouts that a page shows."""

from collections.abc import Callable, Iterable
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from rlprm.experiments.report.document import Block, Viewer

Record = dict[str, Any]

_GROUPS = 4


def viewer(records: Iterable[Record], caption: Callable[[Record], str | None]) -> list[Block]:
    """The first groups under each caption; None leaves a record out."""
    shown = {}
    for name, own in groupby(records, caption):
        if name is not None:
            groups = islice(groupby(own, itemgetter("group")), _GROUPS)
            shown[name] = [[{**each, "place": place} for place, each in enumerate(group)] for _, group in groups]
    return [Viewer(shown)] if shown else []
