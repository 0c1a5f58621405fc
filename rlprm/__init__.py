"""RL training of reasoning models with process rewards. These names are the public API; each loads on first use."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl import GRPOConfig

    from rlprm.errors import UserError
    from rlprm.labelling.files import read_labels
    from rlprm.pipeline.scorers import load_scorer
    from rlprm.pipeline.searcher import Searcher
    from rlprm.rewards.base import CallReward, Reward, StepReward
    from rlprm.rewards.expert import ExpertStepReward
    from rlprm.rewards.outcome import OutcomeReward
    from rlprm.rewards.process import ProcessReward, UpkeepSettings
    from rlprm.rewards.ranking import RankerReward
    from rlprm.rewards.sprm import SprmReward
    from rlprm.rewards.tool_calls import ReferenceCallReward, UsefulCallReward
    from rlprm.rollout.steps import StepSettings
    from rlprm.rollout.toolbox import ToolSettings
    from rlprm.rollout.trees import TreeSettings
    from rlprm.scorers import StepScorer
    from rlprm.scorers.encoder import GroundedPRM
    from rlprm.search.branches import SearchResult
    from rlprm.tasks.readers import read_problems
    from rlprm.tools.calculator import calculator
    from rlprm.tools.search import Search
    from rlprm.trainers.grpo import GRPOTrainer
    from rlprm.trainers.ppo import PPOTrainer
    from rlprm.trainers.ppo_config import PPOConfig
    from rlprm.types import (
        Call,
        Fork,
        GoldCall,
        Group,
        LabelledTrace,
        Passage,
        Problem,
        Query,
        Reference,
        Rollout,
        Step,
        Trace,
        Verdict,
    )

__all__ = [
    "Call", "CallReward", "ExpertStepReward", "Fork", "GRPOConfig", "GRPOTrainer", "GoldCall", "GroundedPRM", "Group",
    "LabelledTrace", "OutcomeReward", "PPOConfig", "PPOTrainer", "Passage", "Problem", "ProcessReward", "Query",
    "RankerReward", "Reference", "ReferenceCallReward", "Reward", "Rollout", "Search", "SearchResult", "Searcher",
    "SprmReward", "Step", "StepReward", "StepScorer", "StepSettings", "ToolSettings", "Trace", "TreeSettings",
    "UpkeepSettings", "UsefulCallReward", "UserError", "Verdict", "calculator", "launch", "load_scorer", "read_labels",
    "read_problems",
]  # fmt: skip

_HOMES = {
    "CallReward": "rlprm.rewards.base",
    "ExpertStepReward": "rlprm.rewards.expert",
    "GRPOConfig": "trl",
    "GRPOTrainer": "rlprm.trainers.grpo",
    "GroundedPRM": "rlprm.scorers.encoder",
    "OutcomeReward": "rlprm.rewards.outcome",
    "PPOConfig": "rlprm.trainers.ppo_config",
    "PPOTrainer": "rlprm.trainers.ppo",
    "ProcessReward": "rlprm.rewards.process",
    "RankerReward": "rlprm.rewards.ranking",
    "ReferenceCallReward": "rlprm.rewards.tool_calls",
    "Reward": "rlprm.rewards.base",
    "Search": "rlprm.tools.search",
    "SearchResult": "rlprm.search.branches",
    "Searcher": "rlprm.pipeline.searcher",
    "SprmReward": "rlprm.rewards.sprm",
    "StepReward": "rlprm.rewards.base",
    "StepScorer": "rlprm.scorers",
    "StepSettings": "rlprm.rollout.steps",
    "ToolSettings": "rlprm.rollout.toolbox",
    "TreeSettings": "rlprm.rollout.trees",
    "UpkeepSettings": "rlprm.rewards.process",
    "UsefulCallReward": "rlprm.rewards.tool_calls",
    "UserError": "rlprm.errors",
    "calculator": "rlprm.tools.calculator",
    "load_scorer": "rlprm.pipeline.scorers",
    "read_labels": "rlprm.labelling.files",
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
