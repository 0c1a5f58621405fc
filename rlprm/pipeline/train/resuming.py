"""What a checkpoint tells the next launch of its run: the data that it was made with, and the time that it took."""

import json
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from rlprm.config.data import Datasets
from rlprm.errors import UserError
from rlprm.runs.timing import Stopwatch
from rlprm.types import Passage, Problem

_KEPT_AS = "Handover"


class Handover(TrainerCallback):
    """`earlier` comes from `check_data`."""

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self._digests, self.stopwatch = earlier["digests"], Stopwatch(earlier)

    def kept(self) -> dict[str, Any]:
        """For `stateful_callbacks` in trainer_state.json."""
        return {_KEPT_AS: {"digests": self._digests, **self.stopwatch.read()}}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks.update(self.kept())

    on_evaluate = on_step_end  # which comes between a step and its checkpoint


def check_data(data: Datasets, checkpoint: str | None, knowledge: Sequence[Passage] = ()) -> dict[str, Any]:
    """Refuses a checkpoint that was made with other data. Returns what it hands over."""
    state = json.loads(Path(checkpoint, "trainer_state.json").read_bytes()) if checkpoint else {}
    earlier, digests = state.get("stateful_callbacks", {}).get(_KEPT_AS, {}), _digests(data, knowledge)
    if changed := [key for key, digest in earlier.get("digests", {}).items() if digests.get(key) != digest]:
        raise UserError(
            f"The contents or the order of `{changed[0]}` have changed since {checkpoint} was saved. "
            "Restore its files, or start a new run, without --resume."
        )
    return {**(earlier or _logged_seconds(state.get("log_history", []))), "digests": digests}


def _logged_seconds(history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a checkpoint that hands nothing over. A row's `step_time` is the mean since the row before."""
    rows = [{"step": 0}, *(row for row in history if "step_time" in row)]
    seconds = sum(row["step_time"] * (row["step"] - last["step"]) for last, row in pairwise(rows))
    return {"seconds_by_phase": {"rl": seconds}} if seconds else {}


def _digests(data: Datasets, knowledge: Sequence[Passage]) -> dict[str, str]:
    """By recipe key. They are of what was read, so a file may be saved again or copied."""
    splits = {"train": data.train, "validation": data.validation}
    splits |= {f"eval: {name}": problems for name, problems in data.eval.items()}
    digests = {f"data.{split}": _digest(map(_contents, problems)) for split, problems in splits.items()}
    return digests | ({"rlag.knowledge": _digest(passage.text for passage in knowledge)} if knowledge else {})


def _contents(problem: Problem) -> list[Any]:
    query, gold = problem.query, problem.reference
    columns = [(str(name), problem.columns[name]) for name in sorted(problem.columns, key=str)]
    return [query.asked, query.context, gold.answer, gold.aliases, gold.steps, columns]


def _digest(items: Iterable[Any]) -> str:
    digest = sha256()
    for item in items:  # the repr of an object, such as an image, may hold its address
        digest.update(json.dumps(item, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]
