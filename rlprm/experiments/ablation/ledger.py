"""An ablation's results: a CSV row for each run, and a JSON file that says how to read them. They are all that a
report needs, so they can be committed, and a study can go on from them on another machine."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from filelock import FileLock
from pydantic import BeforeValidator, Field, PlainSerializer

from rlprm.errors import UserError
from rlprm.files.tables import as_written, read_table, table_text
from rlprm.runs.atomic import write_text
from rlprm.settings import Settings
from rlprm.validation import read_json, validate

RESULTS = "results.csv"

Item = TypeVar("Item")

InCell = Annotated[
    Item, BeforeValidator(lambda cell: json.loads(cell) if isinstance(cell, str) else cell), PlainSerializer(json.dumps)
]
Bits = Annotated[str, Field(pattern=r"^(x([0-9a-f]{2})*)?$")]
"""A flag for each evaluation problem, in hexadecimal. The x keeps a spreadsheet from taking it for a number."""


def to_bits(flags: Sequence[bool]) -> str:
    return "x" + np.packbits(np.array(flags, dtype=bool)).tobytes().hex()


def from_bits(bits: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(bits[1:]), np.uint8), count=count).astype(bool)


class Row(Settings):
    """Seconds are summed over a run's GPUs, or else its cores."""

    arm: str
    seed: int
    accuracy: float | None = None
    status: Literal["finished", "failed"] = "finished"
    validation: float | None = None
    accuracy_before: float | None = None
    updates: int = 0
    sampled_tokens: int = 0
    scorer_tokens: int = 0
    training_seconds: float = 0
    """RL's sampling, scoring and updating."""
    scoring_seconds: float = 0
    labelling_seconds: float = 0
    prm_seconds: float = 0
    """This and labelling are paid once, by all the runs with the same `prms`."""
    prms: str = ""
    """A digest of each one's weights, or else its name."""
    tuned: InCell[dict[str, Any]] = {}
    warm_start: str = ""
    """A digest of its weights."""
    hardware: str = ""
    design: str = ""
    ended: str = ""
    error: str = ""
    stalled: str = ""
    """Why a finished run stopped before its budget was spent."""
    curve: InCell[list[tuple[int, float, float]]] = []
    """Sampled tokens, seconds and accuracy at each validation."""
    correct: Bits = ""

    @property
    def one_off_seconds(self) -> float:
        return self.labelling_seconds + self.prm_seconds


class Outline(Settings):
    format: Literal[1, 2] = 2
    name: str
    model: str
    seeds: dict[str, list[int]]
    """By arm."""
    baseline: str
    primary: tuple[str, str] | None = None
    target: float | None = None
    budget: tuple[str, float]
    problems: int = Field(gt=0)
    problems_digest: str
    slices: dict[str, Bits] = {}
    shared_prms: list[list[str]] = []
    """Sets of arms whose runs should all have the same PRMs. Format 1 lacks it."""

    @property
    def run_count(self) -> int:
        """Without tuning trials."""
        return sum(map(len, self.seeds.values()))


@dataclass(frozen=True)
class Ledger:
    path: Path

    @property
    def trials(self) -> "Ledger":
        return Ledger(self.path.with_name(f"{self.path.stem}_tuning.csv"))

    @property
    def outline_path(self) -> Path:
        return self.path.with_suffix(".json")

    @property
    def audit(self) -> Path:
        """A folder, which exists only if the study has been audited."""
        return self.path.with_name(f"{self.path.stem}_audit")

    def rows(self) -> list[Row]:
        records = read_table(self.path).records if self.path.exists() else []
        return [validate(Row, {k: as_written(cell) for k, cell in r.fields.items() if cell}, r.where) for r in records]

    def record(self, row: Row, by_tuning: bool = False) -> None:
        """In place of any earlier row of the same run."""

        def run_of(each: Row) -> tuple[Any, ...]:
            return each.arm, each.seed, each.tuned if by_tuning else None

        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            rows = [*(each for each in self.rows() if run_of(each) != run_of(row)), row]
            write_text(self.path, table_text([*Row.model_fields], ([*each.model_dump().values()] for each in rows)))

    def outline(self) -> Outline:
        if not self.outline_path.exists():
            raise UserError(f"{self.path} needs {self.outline_path.name} beside it. `rlprm ablate` writes both.")
        return read_json(Outline, self.outline_path)

    def open(self, outline: Outline, digests: dict[str, str]) -> None:
        """Refuses to mix this design's rows with another's."""
        remedy = "Undo the change, or choose another --output_dir and --results."
        finished = [row for row in (*self.rows(), *self.trials.rows()) if row.status == "finished"]
        for row in finished:
            if digests.get(row.arm, row.design) != row.design:
                raise UserError(f"{self.path} has results of the arm '{row.arm}' from other settings. {remedy}")
        if finished and self.outline_path.exists() and self.outline().problems_digest != outline.problems_digest:
            raise UserError(f"{self.path} has results on other evaluation problems. {remedy}")
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            write_text(self.outline_path, outline.model_dump_json(indent=1) + "\n")
