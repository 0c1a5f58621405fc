"""A GRPO or PPO run: check all that can be checked, prepare the policy and the PRMs, train, and report."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import gather_object
from trl import GRPOConfig
from trl.generation import vllm_generation

from rlprm.config.recipe import algorithm, hub_options, make_config, model_options, trainer_class, validate_recipe
from rlprm.config.resolve import RecipePaths
from rlprm.config.rewards import PrmSpec, build_rewards, open_prms
from rlprm.config.tools import build_tools
from rlprm.errors import LESS_MEMORY, UserError, naming
from rlprm.models.loading import device_name, load_policy, load_tokenizer
from rlprm.pipeline.loading import LoadedRecipe, check_prompt_lengths, check_room_to_think, load_data
from rlprm.pipeline.stages import check_prm, ready_prm, starting_policy
from rlprm.pipeline.train.logbook import Logbook
from rlprm.pipeline.train.memory import MemoryEstimate, Parallelism
from rlprm.pipeline.train.plan import stage_lines
from rlprm.pipeline.train.prm_check import PrmCheck
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.grading import check_options
from rlprm.runs.folder import ROLLOUTS, RunFolder
from rlprm.runs.ranks import on_main
from rlprm.runs.storage import fingerprint, is_cached, seconds_spent
from rlprm.trainers.callbacks.progress import show_progress
from rlprm.trainers.callbacks.stopping import STOP_FILE, KeepBest, SpendBudget, StopOnRequest, read_best, save_policy
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.trainers.rl.inputs import check_combination, check_problems, is_between_generations
from rlprm.trainers.supervised.warm_start import worked_problems

logger = logging.getLogger(__name__)

_MAY_CHANGE = ("trainer.max_steps", "trainer.num_train_epochs", "rest_problems", "stop_when_stalled")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Job(LoadedRecipe):
    args: GRPOConfig
    rewards: RewardManager
    """Their PRMs are opened when the job runs."""

    def describe(self, config_file: str | None = None, ranks: int | None = None) -> str:
        """The dry run, with its batches, data and memory: as launched, or as planned."""
        args, data, layout = self.args, self.data, Parallelism.launched(self.args)
        if config_file or ranks:
            layout = layout.planned(config_file, ranks, args.fp16 or self.recipe.trainer.get("bf16") is not False)
        if "generation_batch_size" in self.recipe.trainer and layout.ranks != args.world_size:
            raise UserError("trainer.generation_batch_size is shared among ranks. Launch the dry run on them all.")
        groups = args.generation_batch_size // args.num_generations // args.world_size * layout.ranks
        precision = "fp16" if args.fp16 else "bf16" if layout.half_precision else "float32"
        plan = [
            f"Each generation batch has {groups} problems x {args.num_generations} rollouts on {layout.ranks} rank(s), "
            f"in {precision} ({layout}).",
            f"Each update takes {args.gradient_accumulation_steps} micro-batch(es) of "
            f"{args.per_device_train_batch_size} rollouts on each rank.",
            f"Problems: {len(data.train)} to train on, {len(data.validation)} to validate on"
            + "".join(f", {len(problems)} in '{name}' to evaluate on" for name, problems in data.eval.items()),
        ]
        plan += stage_lines(self.recipe, args, data, groups)
        try:
            plan += self.memory(layout).lines()
        except (ValueError, AttributeError) as error:  # a dry run needs no network, and no known architecture
            plan.append(f"There is no estimate of memory: {error}")
        return self.dry_run(plan)

    def memory(self, layout: Parallelism) -> MemoryEstimate:
        return MemoryEstimate(self.recipe, self.args, self.rewards, self.data.all, layout)


def prepare(
    fields: Mapping[str, Any],
    paths: RecipePaths,
    on_joining: Callable[[], object] = lambda: None,
    like: Job | None = None,
    resume: bool = False,
) -> Job:
    """Checks all that can be checked before any weights load.

    `on_joining` is called once this process has joined the other ranks. The data of `like` is reused if its recipe has
    the same `data` section.
    """
    file = paths.recipes[0]
    recipe = validate_recipe(fields, file)
    with naming(file):
        recipe = recipe.located(paths)
        # Plug-ins come first: once ZeRO-3 is set up, a model that one of them loads would be partitioned.
        rewards, tools = build_rewards(recipe.rewards), build_tools(recipe.tools)
        args = make_config(recipe, recipe.output_dir or "runs")
        on_joining()
        check_combination(
            args, rewards, tools, recipe.tree, recipe.resample_flat, recipe.sample_ahead, recipe.environments
        )
        if recipe.quantize and args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
            raise UserError("ZeRO-3 cannot shard quantised weights. Launch with ddp.yaml, or remove `quantize`.")
        if recipe.data.validation is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise UserError("trainer.eval_strategy and trainer.eval_on_start need data.validation. Add it.")
        validates = recipe.data.validation is not None if recipe.budget else args.eval_strategy != "no"
        if recipe.early_stopping_patience and not validates:
            raise UserError("early_stopping_patience needs validation. Set data.validation and trainer.eval_steps.")

        is_alike = like and like.recipe.data == recipe.data and not (like.recipe.environment or recipe.environment)
        data = like.data if like and is_alike else load_data(recipe)
        check_problems(data.train, rewards, tools, recipe.environments)
        check_options(data.all[len(data.train) :])  # held-out answers are graded whatever the rewards
        earlier = RunFolder.reopen(recipe.output_dir, file) if resume else None
        job = Job(file, recipe, data, tools, rewards.grader, earlier, resume, args, rewards)
        for prm in recipe.prms.values():
            check_prm(job, prm)
        if recipe.warm_start and recipe.warm_start.sampled:
            job.grader.check(data.train)
        elif recipe.warm_start:
            one = recipe.warm_start.model_copy(update={"examples": 1})
            worked_problems(data.train, one, job.grader.checker, recipe.seed)
    return job


def run(job: Job) -> str | None:
    """Returns the report for the terminal, on the main process."""
    recipe = job.recipe
    transformers.logging.disable_progress_bar()
    _check_machine(job)
    with Logbook(job) as logbook:
        checkpoint, update = logbook.open(_MAY_CHANGE)
        folder, stopwatch = logbook.folder, logbook.stopwatch
        if checkpoint:
            on_main(lambda: _check_checkpoint(job.args, folder, checkpoint, update))
        else:
            check_room_to_think(recipe, job.args.max_completion_length)
        context = check_prompt_lengths(recipe, job.tools, job.data.all, job.args.max_completion_length)

        keep_in = folder if logbook.is_main else None
        with stopwatch.phase("warm_start"):
            policy = starting_policy(job, keep_in)
        with stopwatch.phase("prm"):
            prms = {name: ready_prm(job, spec, policy, keep_in, name) for name, spec in recipe.prms.items()}
        _check_cache_is_shared([policy, *(prm.path for prm in prms.values() if prm.path)])

        stopper = StopOnRequest(folder.path)  # before colocated vLLM makes a lone process look like a rank
        trainer = _build_trainer(job, policy, prms, folder.path, context)
        if recipe.budget:
            trainer.add_callback(SpendBudget(recipe.budget, trainer.rollout_log, validates=bool(job.data.validation)))
        trainer.add_callback(KeepBest(trainer, folder.path / "best", recipe.early_stopping_patience))
        trainer.add_callback(PrmCheck(job, trainer, logbook))
        trainer.add_callback(_Record(trainer, logbook))
        show_progress(trainer, algorithm(recipe).upper())
        if logbook.is_main:
            trainer.add_callback(logbook.start_tracking())
        trainer.add_callback(stopper)

        with stopwatch.phase("rl"), stopper.listening():
            trainer.train(checkpoint)
        save_policy(trainer, folder.path / "final")
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
        facts = {
            "best": read_best(folder.path / "best"),
            "updates": trainer.state.global_step,
            "stalled": trainer.stalled,
            "world_size": trainer.args.world_size,
            "device": device_name(),
            "threads": torch.get_num_threads(),
            "peak_gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
            "shares_prefixes": trainer.shares_prefixes,
            **trainer.rollout_log.token_counts,
            "credit_rules": trainer.rewards.rule_names,
            "starting_policy": policy,
            "prms": {name: prm.path for name, prm in prms.items()},
            "prm_seconds": {name: seconds_spent(prm.path) for name, prm in prms.items() if prm.path},
        }
        return logbook.conclude(facts) if logbook.is_main else None


def _build_trainer(job: Job, policy: str, prms: dict[str, PrmSpec], output_dir: Path, context: int) -> GRPOTrainer:
    recipe = job.recipe
    args = make_config(recipe, str(output_dir))  # anew, since a stage's own trainer resets accelerate's state
    args.reward_weights = [each.weight for each in job.rewards]
    if args.use_vllm and args.vllm_mode == "colocate":  # or it would want a cache for the model's whole context
        args.vllm_max_model_length = args.vllm_max_model_length or context
    open_prms(job.rewards, prms)
    transformers.set_seed(recipe.seed)
    # `load_policy` applies them, though TRL says that they are ignored.
    logging.getLogger("trl.trainer.grpo_trainer").addFilter(lambda said: "model_init_kwargs" not in said.getMessage())
    trainer = trainer_class(recipe)(
        load_policy(policy, recipe.lora, model_options(recipe)),
        [each.reward for each in job.rewards],
        args,
        job.data.train,
        job.data.validation or None,
        steps=recipe.steps,
        system_prompt=recipe.system_prompt,
        tools=job.tools,
        tool_settings=recipe.tools,
        environment_factory=recipe.environments,
        tree=recipe.tree,
        resample_flat=recipe.resample_flat,
        rest_problems=recipe.rest_problems,
        stop_when_stalled=recipe.stop_when_stalled,
        share_prefixes=recipe.share_prefixes,
        sample_ahead=recipe.sample_ahead,
        processing_class=load_tokenizer(recipe.model, **hub_options(recipe)),
    )
    for weight in trainer.model.parameters() if recipe.quantize else ():
        if weight.requires_grad:  # TRL has cast the adapter to bf16, in which small updates would be lost
            weight.data = weight.data.float()
    return trainer


class _Record(transformers.TrainerCallback):
    """Answers the evaluation sets as training begins and ends, since only then is the policy on its devices."""

    def __init__(self, trainer: GRPOTrainer, logbook: Logbook) -> None:
        self._trainer, self._logbook = trainer, logbook

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._logbook.evaluate("before", state.global_step, self._trainer.answer)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._logbook.evaluate("after", state.global_step, self._trainer.answer)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks.update(self._logbook.handover())

    on_evaluate = on_step_end  # which comes between a step and its checkpoint


def _check_checkpoint(args: GRPOConfig, folder: RunFolder, checkpoint: str, update: int) -> None:
    if 0 < args.max_steps < update:
        raise UserError(f"{checkpoint} is past trainer.max_steps. Raise it to {update} or more.")
    if not is_between_generations(args, update):
        raise UserError(f"{checkpoint} was saved while rollouts were in use. Remove it to resume from the one before.")
    first_batch = {row["group"] for row in takewhile(lambda row: row["update"] == 1, folder.read(ROLLOUTS))}
    if len(first_batch) not in (0, args.generation_batch_size // args.num_generations):
        raise UserError(f"{folder.path} was run on another number of ranks. Resume it on the same number.")
    (folder.path / STOP_FILE).unlink(missing_ok=True)


def _check_cache_is_shared(folders: list[str]) -> None:
    own = [fingerprint(folder) for folder in folders if is_cached(folder)]
    if any(other != own for other in gather_object([own])) and PartialState().is_main_process:
        logger.warning("Machines have built their own warm starts or PRMs, which may differ. Share $RLPRM_CACHE.")


def _check_machine(job: Job) -> None:
    """What a dry run elsewhere cannot check, and would otherwise fail only after the stages."""
    model_options(job.recipe)
    if job.args.use_vllm and not vllm_generation.is_vllm_available():
        raise UserError("trainer.use_vllm needs vLLM, in server mode too. Install rlprm[vllm].")
    for prm in job.recipe.prms.values():
        prm.placement.check()
        if prm.public:
            prm.public.check()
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
