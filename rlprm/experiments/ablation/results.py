"""An ablation's results: a CSV row for each run, and a JSON file that says how to read them. They are all that a
report needs, so they can be committed, and a study can go on from them on another machine."""

import json
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from filelock import FileLock
from more_itertools import duplicates_everseen, map_reduce
from pydantic import BeforeValidator, Field, PlainSerializer

from rlprm.errors import UserError
from rlprm.files.tables import as_written, read_table, table_text
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import METRICS, PREDICTIONS, RunFolder
from rlprm.settings import Settings
from rlprm.validation import read_json, validate

RESULTS = "results.csv"
_COST = "seconds/devices"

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


class RunResult(Settings):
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
    """Sets of arms whose runs should all have the same PRMs. Only older studies list any."""

    @property
    def run_count(self) -> int:
        """Without tuning trials."""
        return sum(map(len, self.seeds.values()))


class ResultsFile:
    def __init__(self, path: Path) -> None:
        self.path, self.outline_path = path, path.with_suffix(".json")
        self.audit = path.with_name(f"{path.stem}_audit")  # a folder, which exists only if the study has been audited
        self._lock_path = path.with_name(f".{path.name}.lock")

    @property
    def trials(self) -> "ResultsFile":
        return ResultsFile(self.path.with_name(f"{self.path.stem}_tuning.csv"))

    def rows(self) -> list[RunResult]:
        records = read_table(self.path).records if self.path.exists() else []
        filled = ({key: as_written(cell) for key, cell in record.fields.items() if cell} for record in records)
        return [validate(RunResult, fields, record.where) for fields, record in zip(filled, records, strict=True)]

    def record(self, row: RunResult, is_trial: bool = False) -> None:
        """In place of any earlier row of the same run. An arm's trials share a seed, and differ in `tuned`."""
        run_of = attrgetter("arm", "seed", "tuned") if is_trial else attrgetter("arm", "seed")
        with FileLock(self._lock_path):
            rows = [*(each for each in self.rows() if run_of(each) != run_of(row)), row]
            cells = ([*each.model_dump().values()] for each in rows)
            write_text(self.path, table_text([*RunResult.model_fields], cells))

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
        with FileLock(self._lock_path):
            write_text(self.outline_path, outline.model_dump_json(indent=1) + "\n")


def unpaired_seeds(rows: Iterable[RunResult]) -> list[int]:
    """Those whose runs began from different weights, as warm starts made on different machines may."""
    starts = {(row.seed, row.warm_start) for row in rows if row.status == "finished"}
    return sorted(set(duplicates_everseen(seed for seed, _ in starts)))


def measurements(folder: RunFolder) -> dict[str, Any]:
    """A finished run's columns. Costs come from the logs, which cover each launch of a resumed run exactly once."""
    summary, logs = folder.summary(), list(folder.read(METRICS))
    answers = map_reduce(folder.read(PREDICTIONS), itemgetter("phase"), itemgetter("correct"))
    accuracies = {phase: round(fmean(flags), 6) for phase, flags in answers.items()}
    curve, updates = list(_curve(logs)), [row for row in logs if _COST in row]
    scoring = sum(row[_COST] * row.get("seconds/scoring", 0) / row["step_time"] for row in updates)
    prms = [Path(path) for path in summary["prms"].values() if path]
    return {
        "accuracy": accuracies.get("after"),
        "accuracy_before": accuracies.get("before"),
        "validation": curve[-1][2] if curve else None,
        **{key: summary[key] for key in ("updates", "sampled_tokens", "scorer_tokens")},
        "training_seconds": round(sum(row[_COST] for row in updates), 1),
        "scoring_seconds": round(scoring, 1),
        "labelling_seconds": round(sum(stages.get("labels", 0) for stages in summary["prm_seconds"].values()), 1),
        "prm_seconds": round(sum(stages.get("prm", 0) for stages in summary["prm_seconds"].values()), 1),
        "prms": " ".join(_weights_digest(prm) if any(prm.glob("*.safetensors")) else prm.name for prm in prms),
        "warm_start": _weights_digest(Path(summary["starting_policy"])),
        "hardware": f"{summary['world_size']} x {summary['device']}",
        "stalled": summary.get("stalled") or "",
        "curve": curve,
        "correct": to_bits(answers["after"]) if "after" in answers else "",
    }


def _curve(logs: list[dict[str, Any]]) -> Iterator[tuple[int, float, float]]:
    tokens, seconds, last = 0, 0.0, None
    for row in logs:
        tokens, seconds = row.get("sampled_tokens", tokens), seconds + row.get(_COST, 0)
        if "eval_accuracy" in row and row["update"] != last:  # a resumed run validates on starting, again
            last = row["update"]
            yield int(tokens), round(seconds, 1), round(row["eval_accuracy"], 4)


def _weights_digest(model: Path) -> str:
    """Of the end of each file, which any training changes."""
    digest = sha256()
    for file in sorted(model.glob("*.safetensors")):
        with file.open("rb") as weights:
            weights.seek(max(file.stat().st_size - 2**24, 0))
            digest.update(weights.read())
    return f"x{digest.hexdigest()[:8]}"
