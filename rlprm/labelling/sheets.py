"""A blind sheet of steps for a user's own analysts to mark, and reading their marks back."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from random import Random

from rlprm.errors import UserError
from rlprm.files.tables import read_table, table_text
from rlprm.tasks.readers.columns import TRUTHS
from rlprm.types import LabelledTrace

_COLUMNS = ("item", "context", "question", "earlier steps", "step", "verdict (right or wrong)", "note")


def blind_sheet(traces: Sequence[LabelledTrace], size: int, seed: int) -> str:
    """CSV of one random step from each of `size` random traces, with no label, score, outcome or author."""
    rng, rows = Random(seed), []
    usable = [item for item in traces if item.trace.steps]
    for item in rng.sample(usable, min(size, len(usable))):
        query, steps = item.trace.query, item.trace.steps
        index = rng.randrange(len(steps))
        rows.append([_code(item, index), query.context, query.asked, "\n".join(steps[:index]), steps[index], "", ""])
    return table_text(_COLUMNS, rows)


def read_sheet(path: str | Path, traces: Sequence[LabelledTrace]) -> list[LabelledTrace]:
    """A trace for each marked step, which ends there. `about["was"]` is the label that the file gave that step."""
    steps = {_code(item, index): (item, index) for item in traces for index in range(len(item.labels))}
    marked: dict[str, LabelledTrace | None] = {}
    for record in read_table(path, lambda cells: "item" in map(str.lower, cells)).records:
        cells = {heading.lower().partition(" (")[0]: cell.lower() for heading, cell in record.fields.items()}
        if not cells.keys() >= {"item", "verdict"}:
            raise UserError(f"{path}: the columns 'item' and 'verdict' are needed. Restore their headings.")
        code, word = cells["item"], cells["verdict"]
        if code not in steps or code in marked:
            problem = "stands twice. Keep one" if code in marked else "is in none of these traces. Give the sheet's own"
            raise UserError(f"{record.where}: the item '{code}' {problem}.")
        if word not in TRUTHS:
            raise UserError(f"{record.where}: the verdict is '{word}'. Write right or wrong, or leave it empty.")
        marked[code] = None if TRUTHS[word] is None else _marked(*steps[code], bool(TRUTHS[word]))
    if not any(marked.values()):
        raise UserError(f"{path}: no step has a verdict yet. Write right or wrong in that column.")
    return list(filter(None, marked.values()))


def _marked(item: LabelledTrace, index: int, label: bool) -> LabelledTrace:
    trace, unknown = replace(item.trace, steps=item.trace.steps[: index + 1]), (None,) * index
    about = {**item.about, "was": item.labels[index]}
    return LabelledTrace(trace, (*unknown, label), (*unknown, None), id=item.id, about=about)


def _code(item: LabelledTrace, index: int) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return (
        "s"
        + sha256(ascii((item.id, item.trace.query.question, item.trace.steps[: index + 1])).encode()).hexdigest()[:10]
    )
