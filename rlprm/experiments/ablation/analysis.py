"""What an ablation's results show. Arms are compared on the seeds that both have finished."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from rlprm.errors import UserError
from rlprm.experiments.ablation.results import Outline, ResultsFile, RunResult, from_bits, to_bits
from rlprm.metrics.estimates import ALPHA, Estimate, crossed_mean, holm


@dataclass(frozen=True)
class Contrast:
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


@dataclass(frozen=True)
class Analysis:
    outline: Outline
    rows: Sequence[RunResult]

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

    def on_seeds_of(self, arms: Iterable[str]) -> Self:
        """Only the seeds that all these arms have finished, and the arms that have finished all those seeds.

        Seeds differ more than arms do, so this is the view to set means side by side in. If the arms have no seed in
        common, it is the whole study.
        """
        if not (seeds := self.shared_seeds(*arms)):
            return self
        complete = {arm for arm, rows in self.finished.items() if rows.keys() >= {*seeds}}
        return replace(self, rows=[row for row in self.rows if row.arm in complete and row.seed in seeds])

    def shared_seeds(self, *arms: str) -> list[int]:
        return [seed for seed in self.seeds if all(seed in self.finished.get(arm, ()) for arm in arms)]

    @cached_property
    def finished(self) -> dict[str, dict[int, RunResult]]:
        """By arm and seed, without the arms that have no result."""
        done = sorted((row for row in self.rows if row.status == "finished"), key=lambda row: row.seed)
        by_arm = {arm: {row.seed: row for row in done if row.arm == arm} for arm in self.outline.seeds}
        return {arm: rows for arm, rows in by_arm.items() if rows}

    @cached_property
    def seeds(self) -> list[int]:
        """Those that some arm has finished."""
        return sorted({seed for rows in self.finished.values() for seed in rows})

    @property
    def is_even(self) -> bool:
        """Whether every arm with a result has finished the same seeds."""
        return self.shared_seeds(*self.finished) == self.seeds

    @property
    def failed(self) -> list[RunResult]:
        return [row for row in self.rows if row.status == "failed"]

    @property
    def hardware(self) -> list[str]:
        return sorted({row.hardware for row in self.rows if row.status == "finished"})

    @property
    def remade_prms(self) -> dict[tuple[str, ...], int]:
        """By the arms that should have shared one, how many PRMs they had, as after a lost cache."""
        prms = {arm: {row.prms for row in rows.values()} for arm, rows in self.finished.items()}
        listed = {arm for arms in self.outline.shared_prms for arm in arms}
        # Any other arm was meant to share one if two of its seeds did.
        others = [[arm] for arm, own in prms.items() if arm not in listed and len(own) < len(self.finished[arm])]
        begun = (tuple(arm for arm in arms if arm in prms) for arms in (*self.outline.shared_prms, *others))
        return {arms: count for arms in begun if (count := len({prm for arm in arms for prm in prms[arm]})) > 1}

    @property
    def accuracy_before(self) -> float | None:
        """Unknown until it has been measured on every seed."""
        by_seed = {row.seed: row.accuracy_before for row in self.rows if row.accuracy_before is not None}
        return fmean(by_seed.values()) if by_seed and by_seed.keys() >= {*self.seeds} else None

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
        has_starts, length = all(row.seed in starts for row in rows), min(map(len, later))
        curves = [
            [*([starts[row.seed]] if has_starts else []), *own[len(own) - length :]]
            for row, own in zip(rows, later, strict=True)
        ]
        return np.array(curves, dtype=float).reshape(len(curves), length + has_starts, 3)

    @property
    def target(self) -> float | None:
        ends = [row.validation for row in self.finished.get(self.outline.baseline, {}).values()]
        known = [end for end in ends if end is not None]
        return self.outline.target or (fmean(known) if known else None)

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
