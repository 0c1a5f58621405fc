"""An ablation's results, and what they show.

They are a CSV row for each run, and a JSON outline that says how to read the rows. A report needs nothing else, so the
two files can be committed, and a study can go on from them on another machine.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from math import ceil
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from filelock import FileLock
from more_itertools import duplicates_everseen
from pydantic import BeforeValidator, Field, PlainSerializer

from rlprm.errors import UserError
from rlprm.files.records import read_json
from rlprm.files.tables import as_written, read_table, table_text
from rlprm.metrics.estimates import ALPHA, Estimate, crossed_mean, holm
from rlprm.runs.storage import write_text
from rlprm.settings import Settings, validate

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


class Contrast(NamedTuple):
    arm: str
    rival: str
    seeds: int
    difference: Estimate
    p_value: float | None
    """Holm's, over all the contrasts but the primary one, which stands alone."""
    is_primary: bool

    @property
    def separates(self) -> bool:
        return self.p_value is not None and self.p_value < ALPHA


class Spent(NamedTuple):
    tokens: float
    seconds: float


class Analysis:
    """Arms are compared on the seeds that both have finished."""

    def __init__(self, outline: Outline, rows: Sequence[RunResult]) -> None:
        self.outline, self.rows = outline, rows
        self.failed = [row for row in rows if row.status == "failed"]
        done = sorted((row for row in rows if row.status == "finished"), key=attrgetter("seed"))
        by_arm = {arm: {row.seed: row for row in done if row.arm == arm} for arm in outline.seeds}
        self.finished = {arm: by_seed for arm, by_seed in by_arm.items() if by_seed}
        self.seeds = sorted({row.seed for row in done})
        self.hardware = sorted({row.hardware for row in done})
        self.is_even = all(len(by_seed) == len(self.seeds) for by_seed in self.finished.values())
        ends = [row.validation for row in done if row.arm == outline.baseline and row.validation is not None]
        self.target = outline.target or (fmean(ends) if ends else None)
        # The accuracy before RL is unknown until it has been measured on every seed.
        before = {row.seed: row.accuracy_before for row in rows if row.accuracy_before is not None}
        self.accuracy_before = fmean(before.values()) if before and before.keys() >= {*self.seeds} else None

    @classmethod
    def of(cls, results: ResultsFile) -> Self:
        """Rows of arms and seeds that the design has dropped stay in the file, and are not counted."""
        outline = results.outline()
        rows = [row for row in results.rows() if row.seed in outline.seeds.get(row.arm, ())]
        for row in rows:
            if row.status == "finished" and len(row.correct) != len(to_bits([False] * outline.problems)):
                raise UserError(
                    f"{results.path}: `correct` of '{row.arm}', seed {row.seed}, does not cover {outline.problems} "
                    "problems. Restore the row, or remove it and run `rlprm ablate` again."
                )
        return cls(outline, [_with_prm_digests(row, rows) for row in rows])

    def on_seeds_of(self, arms: Iterable[str]) -> "Analysis":
        """Only the seeds that all these arms have finished, and the arms that have finished all those seeds.

        Seeds differ more than arms do, so this is the view to set means side by side in. If the arms have no seed in
        common, it is the whole study.
        """
        if not (seeds := self.shared_seeds(*arms)):
            return self
        complete = {arm for arm, rows in self.finished.items() if rows.keys() >= {*seeds}}
        return Analysis(self.outline, [row for row in self.rows if row.arm in complete and row.seed in seeds])

    def shared_seeds(self, *arms: str) -> list[int]:
        return [seed for seed in self.seeds if all(seed in self.finished.get(arm, ()) for arm in arms)]

    @property
    def remade_prms(self) -> dict[tuple[str, ...], int]:
        """By the arms that should have shared one, how many PRMs they had, as after a lost cache."""
        prms = {arm: {row.prms for row in rows.values()} for arm, rows in self.finished.items()}
        listed = {arm for arms in self.outline.shared_prms for arm in arms}
        # Any other arm was meant to share one if two of its seeds did.
        others = [[arm] for arm, own in prms.items() if arm not in listed and len(own) < len(self.finished[arm])]
        begun = (tuple(arm for arm in arms if arm in prms) for arms in (*self.outline.shared_prms, *others))
        return {arms: count for arms in begun if (count := len({prm for arm in arms for prm in prms[arm]})) > 1}

    def accuracy(self, arm: str, slice_name: str | None = None) -> Estimate:
        return crossed_mean(self._outcomes(arm, list(self.finished[arm]), slice_name))

    def difference(self, arm: str, rival: str, slice_name: str | None = None) -> Estimate:
        own, other = (self._outcomes(each, self.shared_seeds(arm, rival), slice_name) for each in (arm, rival))
        return crossed_mean(own - other)

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """The primary one first; then each arm against the baseline."""
        primary, baseline = self.outline.primary, self.outline.baseline
        planned = [(arm, baseline) for arm in self.outline.seeds if arm != baseline]
        contrasts = []
        for family in ([primary] if primary else [], [pair for pair in planned if {*pair} != {*(primary or ())}]):
            differences = {pair: self.difference(*pair) for pair in family if self.shared_seeds(*pair)}
            # A pair that has no test yet counts in its family, or an early look would be too ready to call a gap.
            p_values = [1 if each.p_value is None else each.p_value for each in differences.values()]
            adjusted = holm(p_values + [1] * (len(family) - len(differences)))
            contrasts += [
                Contrast(*pair, len(self.shared_seeds(*pair)), each, each.p_value and p_value, pair == primary)
                for (pair, each), p_value in zip(differences.items(), adjusted, strict=False)
            ]
        return contrasts

    def curves(self, arm: str) -> np.ndarray:
        """(seed, validation, [tokens, seconds, accuracy]). Each begins at its warm start's, if all are known."""
        rows = self.finished[arm].values()
        starts = {row.seed: point for row in self.rows for point in row.curve[:1] if not point[0]}
        later = [[point for point in row.curve if point[0]] for row in rows]
        longest = max(map(len, later))
        for row, own in zip(rows, later, strict=True):
            own += own[-1:] * (longest - len(own)) if row.stalled else []  # it stays where it stopped
        length = min(map(len, later))
        curves = [own[len(own) - length :] for own in later]
        if all(row.seed in starts for row in rows):
            curves = [[starts[row.seed], *own] for row, own in zip(rows, curves, strict=True)]
        return np.array(curves, dtype=float).reshape(len(curves), len(curves[0]), 3)

    def to_target(self, arm: str) -> Spent | None:
        """Where the arm's mean curve first reaches the target, between validations by a straight line."""
        curve, target = self.curves(arm).mean(axis=0), self.target
        for before, after in pairwise([*curve[:1], *curve]):
            if target and after[2] >= target - 1e-9:
                share = min((target - before[2]) / (after[2] - before[2]), 1) if after[2] > before[2] else 1
                return Spent(*(before + share * (after - before))[:2].tolist())
        return None

    def mean(self, arm: str, column: str) -> float:
        return fmean(getattr(row, column) for row in self.finished[arm].values())

    def amortised_seconds(self, arm: str) -> float:
        """A run's share of the one-off cost. Each distinct PRM is paid for once."""
        rows = self.finished[arm].values()
        return sum({row.prms: row.one_off_seconds for row in rows}.values()) / len(rows)

    def break_even(self, arm: str, rival: str) -> int | None:
        """After how many runs to the target the arm has saved its extra one-off cost. None if it saves nothing."""
        own, other = self.to_target(arm), self.to_target(rival)
        if own is None or other is None or own.seconds >= other.seconds:
            return None
        extra = self.mean(arm, "one_off_seconds") - self.mean(rival, "one_off_seconds")
        return max(ceil(extra / (other.seconds - own.seconds)), 1)

    def _outcomes(self, arm: str, seeds: Sequence[int], slice_name: str | None) -> np.ndarray:
        count = self.outline.problems
        table = np.array([from_bits(self.finished[arm][seed].correct, count) for seed in seeds], dtype=float)
        return table if slice_name is None else table[:, from_bits(self.outline.slices[slice_name], count)]


def _with_prm_digests(row: RunResult, rows: Sequence[RunResult]) -> RunResult:
    """Older rows name a trained PRM by its cache folder. A later row of the arm with the same costs has its digest."""
    origin = attrgetter("arm", "labelling_seconds", "prm_seconds")
    alike = [other for other in rows if origin(other) == origin(row) and other.prms.startswith("x")]
    return row.model_copy(update={"prms": alike[0].prms}) if row.prms.startswith("prm-") and alike else row
