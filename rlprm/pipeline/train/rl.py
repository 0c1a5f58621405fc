"""A whole run: claim a folder, prepare the policy and the PRMs, train, and report."""

import logging
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import gather_object

from rlprm.config.rewards import PrmSpec
from rlprm.config.trainer import algorithm, make_config, model_options, trainer_class
from rlprm.errors import UserError
from rlprm.models.loading import device_name, load_policy, load_tokenizer
from rlprm.pipeline.policies import check_prompt_lengths
from rlprm.pipeline.stages import ready_prm, starting_policy
from rlprm.pipeline.train.job import Job, check_machine
from rlprm.pipeline.train.logbook import HeldOut, Logbook, held_out_results
from rlprm.pipeline.train.resuming import Handover, check_data
from rlprm.runs.cache import cache_root, fingerprint, seconds_spent
from rlprm.runs.folder import ROLLOUTS, RunFolder
from rlprm.runs.ranks import on_main
from rlprm.trainers.callbacks.best import KeepBest, read_best, save_policy
from rlprm.trainers.callbacks.budget import SpendBudget
from rlprm.trainers.callbacks.progress import show_progress
from rlprm.trainers.callbacks.stopping import STOP_FILE, StopOnRequest
from rlprm.trainers.rl.checks import is_between_generations
from rlprm.trainers.rl.grpo import GRPOTrainer

logger = logging.getLogger(__name__)


def run(job: Job, resume: bool = False) -> str | None:
    """Returns the report for the terminal, on the main process."""
    recipe, is_main = job.recipe, PartialState().is_main_process
    transformers.logging.disable_progress_bar()
    check_machine(job)
    with ExitStack() as cleanup:
        folder, checkpoint = on_main(lambda: _open_folder(job, resume, cleanup))
        handover = Handover(on_main(lambda: check_data(job.data, checkpoint)))
        stopwatch = handover.stopwatch
        check_prompt_lengths(recipe, job.tools, job.data.all, job.args.max_completion_length)
        with stopwatch.phase("warm_start"):
            policy = starting_policy(recipe, job.data.train, job.tools)
        with stopwatch.phase("prm"):
            prms = {
                spec.name: ready_prm(spec.prm, recipe, policy, job.data.train) for spec in recipe.rewards if spec.prm
            }
        _check_cache_is_shared([policy, *(prm.path for prm in prms.values() if prm.path)])
        stopper = StopOnRequest(folder.path)  # before colocated vLLM makes a lone process look like a rank
        trainer = build_trainer(job, policy, prms, folder.path)

        held_out = HeldOut(trainer, job.data.eval, folder, recipe.data.eval_before, stopwatch)
        if recipe.budget:
            trainer.add_callback(SpendBudget(recipe.budget, trainer.rollout_log, validates=bool(job.data.validation)))
        trainer.add_callback(held_out)
        trainer.add_callback(KeepBest(trainer, folder.path / "best", recipe.early_stopping_patience))
        show_progress(trainer, algorithm(recipe).upper())
        logbook = cleanup.enter_context(Logbook.open(recipe, folder)) if is_main else None
        if logbook:
            trainer.add_callback(logbook.tracker)
        trainer.add_callback(handover)
        trainer.add_callback(stopper)

        with stopwatch.phase("rl"), stopper.listening():
            trainer.train(checkpoint)
        save_policy(trainer, folder.path / "final")
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
        if not logbook:
            return None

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
            **stopwatch.read(),
            "credit_rules": trainer.rewards.rule_names,
            "starting_policy": policy,
            "prms": {name: prm.path for name, prm in prms.items()},
            "prm_seconds": {name: seconds_spent(prm.path) for name, prm in prms.items() if prm.path},
        }
        return logbook.conclude(held_out_results(folder, job.data.eval), facts)


def build_trainer(job: Job, policy: str, prms: dict[str, PrmSpec], output_dir: Path) -> GRPOTrainer:
    recipe = job.recipe
    args = make_config(recipe, str(output_dir))  # anew, since a stage's own trainer resets accelerate's state
    args.reward_weights = [spec.weight for spec in recipe.rewards]
    rewards = job.rewards(prms)
    transformers.set_seed(recipe.seed)
    return trainer_class(recipe)(
        load_policy(policy, recipe.lora, model_options(recipe)),
        rewards,
        args,
        job.data.train,
        job.data.validation or None,
        steps=recipe.steps,
        system_prompt=recipe.system_prompt,
        tools=job.tools,
        tool_settings=recipe.tools,
        tree=recipe.tree,
        resample_flat=recipe.resample_flat,
        rest_problems=recipe.rest_problems,
        stop_when_stalled=recipe.stop_when_stalled,
        share_prefixes=recipe.share_prefixes,
        processing_class=load_tokenizer(recipe.model, args.trust_remote_code),
    )


def _open_folder(job: Job, resume: bool, cleanup: ExitStack) -> tuple[RunFolder, str | None]:
    """The folder, which is locked until `cleanup`, and the checkpoint to resume from."""
    if resume:
        return _reopen(job, cleanup)
    return cleanup.enter_context(RunFolder.begin(job.recipe.output_dir, job.file.stem, job.recipe.to_yaml())), None


def _reopen(job: Job, cleanup: ExitStack) -> tuple[RunFolder, str]:
    folder = RunFolder.reopen(job.recipe.output_dir, job.file)
    cleanup.enter_context(folder.locked())
    checkpoint, update = folder.last_checkpoint()
    job.recipe.check_resumes(
        folder, {"trainer": {"max_steps", "num_train_epochs"}}, "rest_problems", "stop_when_stalled"
    )
    if 0 < job.args.max_steps < update:
        raise UserError(f"{checkpoint} is past trainer.max_steps. Raise it to {update} or more.")
    if not is_between_generations(job.args, update):
        raise UserError(f"{checkpoint} was saved while rollouts were in use. Remove it to resume from the one before.")
    first_round = {row["group"] for row in takewhile(lambda row: row["update"] == 1, folder.read(ROLLOUTS))}
    if len(first_round) not in (0, job.args.generation_batch_size // job.args.num_generations):
        raise UserError(f"{folder.path} was run on another number of ranks. Resume it on the same number.")
    folder.resume(job.recipe.to_yaml(), update)
    (folder.path / STOP_FILE).unlink(missing_ok=True)
    return folder, str(checkpoint)


def _check_cache_is_shared(folders: list[str]) -> None:
    cached = [fingerprint(folder) for folder in folders if Path(folder).is_relative_to(cache_root())]
    if any(other != cached for other in gather_object([cached])) and PartialState().is_main_process:
        logger.warning("Machines have built their own warm starts or PRMs, which may differ. Share $RLPRM_CACHE.")
