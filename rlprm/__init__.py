"""RL training of reasoning models with process rewards. These names are the public API; each loads on first use."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl import GRPOConfig

    from rlprm.errors import UserError
    from rlprm.rewards.base import Reward, StepReward
    from rlprm.rewards.outcome import OutcomeReward
    from rlprm.rewards.process import ProcessReward
    from rlprm.rollout.steps import StepSettings
    from rlprm.scorers import StepScorer
    from rlprm.scorers.classifier import GroundedPRM
    from rlprm.tasks.readers import read_problems
    from rlprm.trainers.grpo import GRPOTrainer
    from rlprm.types import Group, Passage, Problem, Query, Reference, Rollout, Step, Trace, Verdict

__all__ = [
    "GRPOConfig", "GRPOTrainer", "GroundedPRM", "Group", "OutcomeReward", "Passage", "Problem", "ProcessReward",
    "Query", "Reference", "Reward", "Rollout", "Step", "StepReward", "StepScorer", "StepSettings", "Trace",
    "UserError", "Verdict", "launch", "read_problems",
]  # fmt: skip

_HOMES = {
    "GRPOConfig": "trl",
    "GRPOTrainer": "rlprm.trainers.grpo",
    "GroundedPRM": "rlprm.scorers.classifier",
    "OutcomeReward": "rlprm.rewards.outcome",
    "ProcessReward": "rlprm.rewards.process",
    "Reward": "rlprm.rewards.base",
    "StepReward": "rlprm.rewards.base",
    "StepScorer": "rlprm.scorers",
    "StepSettings": "rlprm.rollout.steps",
    "UserError": "rlprm.errors",
    "read_problems": "rlprm.tasks.readers",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rlprm' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, "rlprm.types")), name)


def launch(recipe: str) -> None:
    """Run the recipe that is being executed as a script, as `accelerate launch recipe.yaml` does, and exit."""
    if sys._getframe(1).f_globals["__name__"] != "__main__":  # a spawned child is importing the file again
        return
    from rlprm.cli import main

    main(["train", recipe, *sys.argv[1:]])
    sys.exit()
