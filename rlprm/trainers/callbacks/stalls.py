"""Noticing that a run has nothing to learn from, and stopping it."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from transformers import TrainerCallback

from rlprm.experience.records import Record
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.grading import Grader
from rlprm.trainers.rl.checks import is_between_generations

logger = logging.getLogger(__name__)

WINDOW = {"rounds": 8, "groups": 160, "rollouts": 800}
"""The least of each that is judged. A policy with 5% of its answers right is then safe, in groups of any size."""
NEARLY_ALL = 0.98

_REMEDIES = {
    "all wrong": "Use a larger warm start, a larger model or easier problems, and check the gold answers.",
    "all right": "Use harder problems.",
    "cut off": "Raise trainer.max_completion_length, or warm-start on shorter solutions.",
    "scored alike": "Check that the rewards can tell this policy's rollouts apart, or use a larger warm start.",
}


class WatchForStalls(TrainerCallback):
    """Every rank sees all the records, so all stop together. Its tallies are saved with a checkpoint."""

    def __init__(self, rewards: RewardManager, has_critic: bool, stops: bool, validates: bool) -> None:
        self._other_rewards = [each.name for each in rewards if not isinstance(each.reward, Grader)]
        self._has_critic, self._stops, self._validates = has_critic, stops, validates
        self.reason: str | None = None
        """Why training was stopped, if it was."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reason = None

    def on_rollouts(self, args: Any, state: Any, records: Sequence[Record]) -> None:
        kept = _kept(state)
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
