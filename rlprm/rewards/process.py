"""Step rewards from a process reward model, which may be updated online from the outcomes of recent rollouts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, Literal

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, gather_object
from more_itertools import sliced
from pydantic import Field
from safetensors.torch import load_file

from rlprm.errors import UserError
from rlprm.labelling.files import label_line, read_labels
from rlprm.rewards.base import Judged, Learner, StepReward, UsesPolicy
from rlprm.rollout.grading import Grader
from rlprm.scorers.base import StepScorer
from rlprm.scorers.classifier import STEP, Classifier
from rlprm.scorers.saved import Calibration, SavedPrm
from rlprm.settings import Settings
from rlprm.types import Group, LabelledTrace, Problem, Trace, Verdict

_STATE, _RECENT = "upkeep.json", "recent.jsonl"
_FEWEST_OF_A_CLASS = 8
_BATCH = 8


class UpkeepSettings(Settings):
    """How a PRM follows the policy, from the outcomes of recent rollouts."""

    mode: Literal["recalibrate", "refresh"] = "recalibrate"
    every: int = Field(default=10, gt=0)
    """Generation batches."""
    learning_rate: float = Field(default=2e-5, gt=0)
    """For `refresh`, which trains a classifier's weights."""


class ProcessReward(StepReward, UsesPolicy):
    """Has a step scorer judge each rollout. The scorer sees the query and the steps, never the reference."""

    upkeep: UpkeepSettings | None = None

    def __init__(self, scorer: StepScorer, credit: Any = None, upkeep: UpkeepSettings | None = None) -> None:
        self.name = "process"
        self.scorer = scorer
        self.credit = credit
        self.upkeep, self.calibration = upkeep, Calibration()

    def check(self, problems: Sequence[Problem]) -> None:
        if self.upkeep:
            Grader().check(problems)

    def attach(self, *_: Any) -> Learner | None:
        return OnlineUpdate(self, self.upkeep) if self.upkeep else None

    def score(self, groups: Sequence[Group]) -> Sequence[Verdict | None]:
        traces = [Trace(group.problem.query, rollout.step_texts) for group in groups for rollout in group.rollouts]
        verdicts = self.scorer.score(traces)
        return [verdict and self.calibration.apply(verdict) for verdict in verdicts] if self.upkeep else verdicts


class OnlineUpdate(Learner):
    """A trace's lowest step score is made to predict its outcome. Every rank does the same work, on all rollouts."""

    def __init__(self, reward: ProcessReward, settings: UpkeepSettings) -> None:
        self._reward, self._settings = reward, settings
        self._recent: list[LabelledTrace] = []
        self._prm: Classifier | None = None
        if self._settings.mode == "refresh":
            if not isinstance(reward.scorer, Classifier) or getattr(reward.scorer.model, "is_quantized", False):
                raise UserError(
                    f"'{reward.name}' is no unquantised classifier, so it cannot be refreshed. Recalibrate it."
                )
            self._prm = reward.scorer
            self._prm.model.float()  # small updates would be lost in bf16

    def observe(self, batch: Sequence[Judged], generation: int) -> None:
        """A stretch with too few right or wrong answers changes nothing."""
        own = []
        for problem, rollout, verdict, correct in batch:
            if verdict and verdict.scores and None not in verdict.scores and not rollout.truncated:
                trace, unknown = Trace(problem.query, rollout.step_texts), (None,) * len(verdict.scores)
                own.append(LabelledTrace(trace, unknown, unknown, outcome=correct, soft=verdict.scores))
        self._recent += gather_object(own)
        if (generation + 1) % self._settings.every == 0:
            outcomes = [bool(item.outcome) for item in self._recent]
            if min(outcomes.count(True), outcomes.count(False)) >= _FEWEST_OF_A_CLASS:
                self._recalibrate(outcomes) if self._prm is None else self._refresh(self._prm, generation)
            self._recent = []

    def _recalibrate(self, outcomes: list[bool]) -> None:
        """The scores have been through the last calibration, so the new one follows it."""
        old = self._reward.calibration
        new = Calibration.fit("platt", [min(score or 0.0 for score in item.soft) for item in self._recent], outcomes)
        temperature, bias = old.temperature * new.temperature, old.bias / new.temperature + new.bias
        self._reward.calibration = Calibration(temperature=temperature, bias=bias)

    def _refresh(self, prm: Classifier, generation: int) -> None:
        """One pass with a new optimiser, so that only the weights need saving."""
        prm.calibration = Calibration()
        optimiser = torch.optim.AdamW(prm.model.parameters(), self._settings.learning_rate, weight_decay=0)
        order = Random(generation).sample(self._recent, len(self._recent))
        for batch in sliced(order, _BATCH):
            inputs = [prm.inputs(item.trace, prm.evidence(item.trace)) for item in batch]
            logits = prm.logits(prm.model.eval(), list(chain(*inputs)))[:, STEP]
            lowest = torch.stack([own.min() for own in logits.split([len(item.labels) for item in batch])])
            outcomes = lowest.new_tensor([item.outcome for item in batch])
            torch.nn.functional.binary_cross_entropy_with_logits(lowest, outcomes).backward()
            torch.nn.utils.clip_grad_norm_(prm.model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        # A GPU's sums differ from run to run, and only the first rank's copy is saved.
        for weight in prm.model.parameters():
            weight.data.copy_(broadcast(weight.data.to(PartialState().device)))

    def save(self, folder: Path) -> None:
        """A refreshed PRM's folder is a whole PRM."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STATE).write_text(json.dumps({"format": 1, "calibration": self._reward.calibration.model_dump()}))
        lines = (label_line(replace(item, id=str(number))) for number, item in enumerate(self._recent))
        (folder / _RECENT).write_text("".join(lines))
        if self._prm:
            self._prm.save(folder)

    def load(self, folder: Path) -> None:
        if not (folder / _STATE).is_file():
            raise UserError(f"{folder} is missing, so this checkpoint was saved without upkeep. Resume it without.")
        if (state := json.loads((folder / _STATE).read_text()))["format"] != 1:
            raise UserError(
                f"{folder / _STATE} is of format {state['format']}, and this release reads 1. Upgrade rlprm."
            )
        self._reward.calibration = Calibration(**state["calibration"])
        self._recent = read_labels(folder / _RECENT) if (folder / _RECENT).stat().st_size else []
        if self._prm:
            self._prm.calibration = SavedPrm.read(folder).calibration
            for shard in folder.glob("*.safetensors"):
                self._prm.model.load_state_dict(load_file(shard), strict=False)
