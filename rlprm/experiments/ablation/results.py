"""An ablation's results: a CSV row for each run, and a JSON file that says how to read them. They are all that a
report needs, so they can be committed, and a study can go on from them on another machine."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from filelock import FileLock
from pydantic import BeforeValidator, Field, PlainSerializer

from rlprm.errors import UserError
from rlprm.files.tables import as_written, read_table, table_text
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import METRICS, PREDICTIONS, RunFolder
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
    """Sets of arms whose runs should all have the same PRMs. Format 1 lacks it."""

    @property
    def run_count(self) -> int:
        """Without tuning trials."""
        return sum(map(len, self.seeds.values()))


@dataclass(frozen=True)
class ResultsFile:
    path: Path

    @property
    def trials(self) -> "ResultsFile":
        return ResultsFile(self.path.with_name(f"{self.path.stem}_tuning.csv"))

    @property
    def outline_path(self) -> Path:
        return self.path.with_suffix(".json")

    @property
    def audit(self) -> Path:
        """A folder, which exists only if the study has been audited."""
        return self.path.with_name(f"{self.path.stem}_audit")

    def rows(self) -> list[RunResult]:
        records = read_table(self.path).records if self.path.exists() else []
        return [
            validate(RunResult, {k: as_written(cell) for k, cell in r.fields.items() if cell}, r.where) for r in records
        ]

    def record(self, row: RunResult, by_tuning: bool = False) -> None:
        """In place of any earlier row of the same run."""

        def run_of(each: RunResult) -> tuple[Any, ...]:
            return each.arm, each.seed, each.tuned if by_tuning else None

        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            rows = [*(each for each in self.rows() if run_of(each) != run_of(row)), row]
            write_text(
                self.path, table_text([*RunResult.model_fields], ([*each.model_dump().values()] for each in rows))
            )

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


_COST = "seconds/devices"


def measurements(folder: RunFolder, known_prms: Collection[str] = ()) -> dict[str, Any]:
    """Costs come from the logs, which cover a resumed run's every launch exactly once."""
    summary, logs = folder.summary(), list(folder.read(METRICS))
    devices, one_off = summary["world_size"], summary["prm_seconds"].values()
    answers = {
        phase: [row["correct"] for row in folder.read(PREDICTIONS) if row["phase"] == phase]
        for phase in ("before", "after")
    }
    curve = list(_curve(logs))
    updates = [row for row in logs if _COST in row]
    return {
        "accuracy": _share(answers["after"]),
        "accuracy_before": _share(answers["before"]),
        "validation": curve[-1][2] if curve else None,
        **{key: summary[key] for key in ("updates", "sampled_tokens", "scorer_tokens")},
        "training_seconds": round(sum(row[_COST] for row in updates), 1),
        "scoring_seconds": round(
            sum(row[_COST] * row.get("seconds/scoring", 0) / row["step_time"] for row in updates), 1
        ),
        "labelling_seconds": round(sum(stages.get("labels", 0) for stages in one_off), 1),
        "prm_seconds": round(sum(stages.get("prm", 0) for stages in one_off), 1),
        "prms": " ".join(_prm_identity(Path(path), known_prms) for path in summary["prms"].values() if path),
        "warm_start": _weights_digest(Path(summary["starting_policy"])),
        "hardware": f"{devices} x {summary['device']}",
        "stalled": summary.get("stalled") or "",
        "curve": curve,
        "correct": to_bits(answers["after"]) if answers["after"] else "",
    }


def _curve(logs: list[dict[str, Any]]) -> Iterator[tuple[int, float, float]]:
    tokens, seconds, last = 0, 0.0, None
    for row in logs:
        tokens, seconds = row.get("sampled_tokens", tokens), seconds + row.get(_COST, 0)
        if "eval_accuracy" in row and row["update"] != last:  # a resumed run validates on starting, again
            last = row["update"]
            yield int(tokens), round(seconds, 1), round(row["eval_accuracy"], 4)


def _share(flags: list[bool]) -> float | None:
    return round(sum(flags) / len(flags), 6) if flags else None


def _prm_identity(prm: Path, known: Collection[str]) -> str:
    """Its folder's name changes when the same PRM is made again, so it serves only where rows have it already."""
    return _weights_digest(prm) if prm.name not in known and any(prm.glob("*.safetensors")) else prm.name


def _weights_digest(model: Path) -> str:
    """Of the end of each file, which any training changes."""
    digest = sha256()
    for file in sorted(model.glob("*.safetensors")):
        with file.open("rb") as weights:
            weights.seek(max(file.stat().st_size - 2**24, 0))
            digest.update(weights.read())
    return f"x{digest.hexdigest()[:8]}"
