"""Everything that can be checked before any weights load."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from trl import GRPOConfig
from trl.generation import vllm_generation

from rlprm.config.data import Datasets, load_datasets
from rlprm.config.paths import RecipePaths
from rlprm.config.recipe import Recipe, validate_recipe
from rlprm.config.rewards import PrmSpec, build_plugin, build_prm_reward, check_prm
from rlprm.config.tools import build_tools
from rlprm.config.trainer import make_config
from rlprm.errors import LESS_MEMORY, UserError, naming
from rlprm.pipeline.loading import as_comments, prompt_lines
from rlprm.pipeline.train.memory import Estimator, MemoryEstimate, Parallelism
from rlprm.rewards.base import BaseReward
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.grading import check_options
from rlprm.tools.base import Tool
from rlprm.trainers.rl.checks import check_combination, check_problems
from rlprm.trainers.supervised.warm_start import worked_problems

_CHARACTERS_A_TOKEN = 3


@dataclass(frozen=True)
class Job:
    file: Path
    recipe: Recipe
    args: GRPOConfig
    data: Datasets
    plugins: dict[str, BaseReward]
    """By name, the rewards that need no PRM."""
    tools: list[Tool]

    def rewards(self, prms: Mapping[str, PrmSpec]) -> list[BaseReward]:
        """In the recipe's order, with these PRMs opened."""
        return [self.plugins.get(s.name) or build_prm_reward(s, prms[s.name]) for s in self.recipe.rewards]

    def describe(self, config_file: str | None = None, ranks: int | None = None) -> str:
        """The resolved recipe, with its batches, data, memory and a prompt as comments: as launched, or as planned."""
        args, data, layout = self.args, self.data, Parallelism.launched(self.args)
        if config_file or ranks:
            layout = layout.planned(config_file, ranks, args.fp16 or self.recipe.trainer.get("bf16") is not False)
        if "generation_batch_size" in self.recipe.trainer and layout.ranks != args.world_size:
            raise UserError("trainer.generation_batch_size is shared among ranks. Launch the dry run on them all.")
        groups = args.generation_batch_size // args.num_generations // args.world_size * layout.ranks
        precision = "fp16" if args.fp16 else "bf16" if layout.half_precision else "float32"
        notes = [
            f"Each round samples {groups} problems x {args.num_generations} rollouts on {layout.ranks} rank(s), "
            f"in {precision} ({layout}).",
            f"Each update takes {args.gradient_accumulation_steps} micro-batch(es) of "
            f"{args.per_device_train_batch_size} rollouts on each rank.",
            f"Problems: {len(data.train)} to train on, {len(data.validation)} to validate on"
            + "".join(f", {len(problems)} in '{name}' to evaluate on" for name, problems in data.eval.items()),
            *data.notes,
        ]
        try:
            notes += self.memory(layout).lines()
        except (
            UserError,
            ValueError,
            AttributeError,
        ) as error:  # a dry run needs no network, and no known architecture
            notes.append(f"There is no estimate of memory: {error}")
        notes += prompt_lines(self.recipe, self.tools, data.train[0])
        return as_comments(notes) + self.recipe.to_yaml().rstrip()

    def memory(self, layout: Parallelism) -> MemoryEstimate:
        longest = max(len(problem.query.context) + len(problem.query.asked) for problem in self.data.all)
        prompt_tokens = (longest + len(self.recipe.system_prompt or "")) // _CHARACTERS_A_TOKEN
        return Estimator(self.recipe, self.args, layout, prompt_tokens).estimate(self.plugins)


def prepare(
    fields: Mapping[str, Any],
    paths: RecipePaths,
    on_joining: Callable[[], object] = lambda: None,
    like: Job | None = None,
) -> Job:
    """`on_joining` is called once this process has joined the other ranks.

    The data of `like` is reused if its recipe has the same `data` section.
    """
    file = paths.recipes[0]
    recipe = validate_recipe(fields, file)
    with naming(file):
        recipe = recipe.located(paths)
        names = [spec.name for spec in recipe.rewards]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two rewards are called '{repeated[0]}'. Give each its own `name`.")
        # Plug-ins come first: once ZeRO-3 is set up, a model that one of them loads would be partitioned.
        plugins = {spec.name: build_plugin(spec) for spec in recipe.rewards if spec.prm is None}
        tools = build_tools(recipe.tools)
        prms = [spec.prm for spec in recipe.rewards if spec.prm is not None]

        args = make_config(recipe, recipe.output_dir or "runs")
        on_joining()
        rewards = RewardManager([plugins.get(spec.name) or build_prm_reward(spec, None) for spec in recipe.rewards])
        check_combination(args, rewards, tools, recipe.tree, recipe.resample_flat)
        if recipe.data.validation is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise UserError("trainer.eval_strategy and trainer.eval_on_start need data.validation. Add it.")
        validates = recipe.data.validation is not None if recipe.budget else args.eval_strategy != "no"
        if recipe.early_stopping_patience and not validates:
            raise UserError("early_stopping_patience needs validation. Set data.validation and trainer.eval_steps.")

        data = like.data if like and like.recipe.data == recipe.data else load_datasets(recipe.data)
        check_problems(data.train, rewards, tools)
        check_options(data.all[len(data.train) :])  # held-out answers are graded whatever the rewards
        for prm in prms:
            check_prm(prm, prm.problems_to_label(recipe.data, data.train))
        if recipe.warm_start:
            one = recipe.warm_start.model_copy(update={"examples": 1})
            worked_problems(data.train, one, rewards.grader.checker, recipe.seed)
    return Job(file, recipe, args, data, plugins, tools)


logger = logging.getLogger(__name__)

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_machine(job: Job) -> None:
    if job.args.use_vllm and not vllm_generation.is_vllm_available():
        raise UserError("trainer.use_vllm needs vLLM, in server mode too. Install rlprm[vllm].")
    for spec in job.recipe.rewards:
        if spec.prm:
            spec.prm.placement.check()
    _check_memory(job)


def _check_memory(job: Job) -> None:
    """The system ends a process that outgrows the host's memory without a word, so this speaks beforehand."""
    try:
        estimate = job.memory(Parallelism.launched(job.args))
    except (ValueError, AttributeError):  # an architecture whose sizes are not known
        return
    weights, there = estimate.resident["the policy"], _capacity()
    is_as_estimated = not job.recipe.trainer.get("model_init_kwargs")  # which may quantise the model, or spread it
    if weights > there and is_as_estimated:
        raise UserError(
            f"The weights of {job.recipe.model} take {weights / 1e9:.1f} GB, and there are {there / 1e9:.1f} GB of "
            "memory. Choose a smaller model, or shard it over GPUs with launch/zero3.yaml."
        )
    if estimate.tensors > there:
        logger.warning(
            "This may need %.1f GB, of %.1f. If it is killed: %s", estimate.tensors / 1e9, there / 1e9, LESS_MEMORY
        )


def _capacity() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
