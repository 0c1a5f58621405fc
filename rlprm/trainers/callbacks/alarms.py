"""Noticing that an update or a whole run has nothing to learn from, or that a step reward no longer tracks outcomes."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import fmean, stdev
from typing import Any

from more_itertools import sliced
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback

from rlprm.errors import StoppedError
from rlprm.experience.records import Record
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.grading import Grader
from rlprm.trainers.rl.inputs import is_between_generations

logger = logging.getLogger(__name__)

WINDOW = {"rounds": 8, "groups": 160, "rollouts": 800}
"""The least of each that is judged. A policy with 5% of its answers right is then safe, in groups of any size."""
NEARLY_ALL = 0.98
_MOST_LOST_BATCHES = 3
DRIFT_ROWS = 8
"""Logged rows that are averaged, and the pause between alarms."""
_ACCURACY_FALL, _REWARD_RISE, _STEP_GROWTH, _AUROC_FALL = 0.05, 0.01, 1.5, 0.15

Rows = Sequence[Mapping[str, Any]]

_REMEDIES = {
    "all wrong": "Use a larger warm start, a larger model or easier problems, and check the gold answers. A PRM counts "
    "only once some answers are right, unless you give it `credit: survivor`.",
    "all right": "Use harder problems.",
    "cut off": "Raise trainer.max_completion_length, or warm-start on shorter solutions.",
    "scored alike": "Check that the rewards can tell this policy's rollouts apart, or use a larger warm start.",
}


class WatchForStalls(TrainerCallback):
    """Every rank sees all the records, so all stop together. Its tallies are saved with a checkpoint."""

    def __init__(self, rewards: RewardManager, has_critic: bool, stops: bool, validates: bool) -> None:
        self._other_rewards = [each.name for each in rewards if not isinstance(each.reward, Grader)]
        self._has_critic, self._stops, self._validates = has_critic, stops, validates
        self._lost_batches = 0  # in a row
        self.reason: str | None = None
        """Why training was stopped, if it was."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reason, self._lost_batches = None, 0

    def on_rollouts(self, args: Any, state: Any, records: Sequence[Record]) -> None:
        kept, faults = _kept(state), [record.get("lost") for record in records]
        self._lost_batches = self._lost_batches + 1 if all(faults) else 0
        if self._lost_batches and (self._lost_batches == _MOST_LOST_BATCHES or not state.global_step):
            raise StoppedError(f"The environment loses every episode: {faults[0]}. Mend it, then run or resume.")
        tally = Counter(rounds=1, rollouts=len(records))
        tally.update(kind for record in records if (kind := _fault(record)))
        for group in (list(own) for _, own in groupby(records, itemgetter("group"))):
            scores = [group[0]["correct"], *map(group[0]["rewards"].get, self._other_rewards)]
            # A critic also learns from the differences between groups, which may be of one rollout.
            is_new = self._has_critic and scores != kept["last_group"]
            tally.update(["groups", _kind(group) if group[0]["settled_group"] and not is_new else "with signal"])
            kept["last_group"] = scores
        kept["window"].append(dict(tally))
        while _is_full(_total(kept["window"][1:])):
            del kept["window"][0]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        kept = _kept(state)
        if not is_between_generations(args, state.global_step) or not _is_full(tally := _total(kept["window"])):
            return
        stall = _stall(tally)
        if stall and self._stops and not control.should_training_stop:
            self.reason = (
                f"Stopped early, at update {state.global_step}, with nothing to learn from: {stall} "
                "To go on regardless, resume with `stop_when_stalled` set to false."
            )
            _say(state, self.reason)
            kept["window"] = []  # so that a resumed run is judged afresh
            control.should_training_stop = control.should_log = True
            control.should_save = args.save_strategy != "no"
            control.should_evaluate = self._validates and args.eval_strategy != "epoch"  # which validates as it ends
        elif (concern := stall or _struggle(tally)) and not kept["has_warned"]:
            kept["has_warned"] = True
            _say(state, f"Update {state.global_step}: {concern}")


def _kept(state: Any) -> dict[str, Any]:
    return state.stateful_callbacks.setdefault("Stalls", {"window": [], "last_group": None, "has_warned": False})


def _fault(record: Record) -> str | None:
    return "truncated" if record["truncated"] else "wrong" if record["correct"] is False else None


def _kind(group: Sequence[Record]) -> str:
    """Of a group that has no signal."""
    grades = {record["correct"] for record in group}
    if 2 * sum(record["truncated"] for record in group) > len(group):
        return "cut off"
    return "all right" if grades == {True} else "all wrong" if grades == {False} else "scored alike"


def _total(window: Sequence[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, window), Counter[str]())


def _is_full(tally: Counter[str]) -> bool:
    return all(tally[unit] >= least for unit, least in WINDOW.items())


def _stall(tally: Counter[str]) -> str | None:
    kinds = sorted(filter(tally.get, _REMEDIES), key=tally.__getitem__, reverse=True)
    if sum(tally[kind] for kind in kinds) < NEARLY_ALL * tally["groups"]:
        return None
    counts = ", ".join(f"{tally[kind]} were {kind}" for kind in kinds)
    remedy = _REMEDIES[kinds[0]]
    return f"of the last {tally['groups']} groups, {counts}, and {tally['with signal']} had any signal. {remedy}"


def _struggle(tally: Counter[str]) -> str | None:
    cut_off, wrong = tally["truncated"], tally["wrong"]
    if cut_off + wrong < NEARLY_ALL * tally["rollouts"]:
        return None
    return (
        f"of the last {tally['rollouts']} rollouts, {cut_off} were cut off and {wrong} were wrong, so what the policy "
        f"learns has little to do with right answers. {_REMEDIES['cut off' if cut_off > wrong else 'all wrong']}"
    )


def _say(state: Any, message: str) -> None:
    if state.is_world_process_zero:
        logger.warning(message)


class DriftAlarms(TrainerCallback):
    """For a step reward that the policy has outgrown, or has learnt to game. It reads the trainer's history."""

    def __init__(self, step_rewards: Sequence[str]) -> None:
        self._names = step_rewards

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        metrics = [f"rewards/{name}/mean" for name in self._names]
        rows = [row for row in state.log_history if any(name in row for name in metrics)]
        if state.is_world_process_zero and any(name in logs for name in metrics) and len(rows) % DRIFT_ROWS == 0:
            for alarm in alarms(rows, self._names):
                logger.warning("Update %d: %s Read rollouts.jsonl, and see `prm.upkeep`.", state.global_step, alarm)


def alarms(rows: Rows, names: Sequence[str]) -> Iterator[str]:
    """The latest window is compared with the first, and with the most accurate."""
    *earlier, latest = sliced(rows, DRIFT_ROWS)
    if not earlier:
        return
    first, best = earlier[0], max(earlier, key=lambda window: _mean(window, "accuracy"))
    if (now := _mean(latest, "steps_per_answer")) > _STEP_GROWTH * (then := _mean(first, "steps_per_answer")):
        yield f"steps have multiplied, from {then:.1f} to {now:.1f} an answer."
    for name in names:
        reward, auroc = f"rewards/{name}/mean", f"rewards/{name}/outcome_auroc"
        has_risen = _mean(latest, reward) > _mean(best, reward) + _REWARD_RISE
        if has_risen and _fell(best, latest, "accuracy", _ACCURACY_FALL):
            yield f"'{name}' rises while accuracy falls, {_change(best, latest, 'accuracy')}."
        if _fell(first, latest, auroc, _AUROC_FALL):
            yield f"'{name}' predicts outcomes less well: its AUROC fell {_change(first, latest, auroc)}."


def _change(before: Rows, after: Rows, key: str) -> str:
    return f"from {_mean(before, key):.2f} to {_mean(after, key):.2f}"


def _values(window: Rows, key: str) -> list[float]:
    return [row[key] for row in window if row.get(key) is not None]


def _mean(window: Rows, key: str) -> float:
    return fmean(_values(window, key) or [0.0])


def _fell(before: Rows, after: Rows, key: str, margin: float) -> bool:
    """By the margin, and by two standard errors."""
    samples = _values(before, key), _values(after, key)
    if min(map(len, samples)) < 2:
        return False
    error = sum(stdev(sample) ** 2 / len(sample) for sample in samples) ** 0.5
    return fmean(samples[0]) - fmean(samples[1]) > max(margin, 2 * error)


class SkipIdleUpdates(TrainerCallback):
    """Given gradients of zero, Adam's momentum and weight decay would still move the weights.

    An optimiser passes over a weight that has no gradient, so an idle update hides them all during its step. That
    holds under DeepSpeed too, which takes the step inside its backward call and must not lose count of it.
    """

    def __init__(self) -> None:
        self.has_signal = False
        """For the trainer to set, on every rank alike, before the update's last backward pass."""
        self._hidden: dict[Tensor, Tensor | None] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper, and then ZeRO's
            optimizer = optimizer.optimizer
        self._hooks = optimizer.register_step_pre_hook(self._hide), optimizer.register_step_post_hook(self._restore)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.has_signal = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _hide(self, optimizer: Optimizer, *_: Any) -> None:
        for group in () if self.has_signal else optimizer.param_groups:
            for weight in group["params"]:
                self._hidden.setdefault(weight, weight.grad)
                weight.grad = None

    def _restore(self, *_: Any) -> None:
        """With offload, ZeRO keeps its gradients' buffers from one update to the next."""
        while self._hidden:
            weight, gradient = self._hidden.popitem()
            weight.grad = gradient
