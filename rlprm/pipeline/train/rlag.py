"""A whole RLAG run: rounds of training, with closed-book accuracy before and after."""

import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import transformers

from rlprm.config.recipe import Recipe, RlagSpec
from rlprm.config.trainer import check_trackers, model_options, trainer_arguments
from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.models.loading import load_policy, unsharded
from rlprm.models.packing import share_if_possible
from rlprm.pipeline.loading import LoadedRecipe
from rlprm.pipeline.policies import check_prompt_lengths, grader, make_chains
from rlprm.pipeline.stages import starting_policy
from rlprm.pipeline.train.logbook import Logbook, held_out_results
from rlprm.pipeline.train.resuming import Handover, check_data
from rlprm.runs.atomic import publish, staging
from rlprm.runs.folder import PREDICTIONS, RunFolder
from rlprm.runs.ranks import join_ranks, on_main
from rlprm.runs.watchdog import watching_other_ranks
from rlprm.trainers.rl.evaluation import prediction, summarise_predictions
from rlprm.trainers.supervised.rlag import Rlag
from rlprm.types import Passage, Problem

_OF_RL = ("tools", "tree", "search", "budget", "early_stopping_patience", "resample_flat")


@dataclass(frozen=True)
class RlagJob:
    subject: LoadedRecipe
    spec: RlagSpec
    knowledge: list[Passage]

    @classmethod
    def of(cls, subject: LoadedRecipe) -> "RlagJob":
        recipe = subject.recipe
        assert recipe.rlag is not None
        if unused := [key for key in _OF_RL if getattr(recipe, key)]:
            raise UserError(f"RLAG has no use for `{unused[0]}`. Remove it.")
        check_trackers(recipe)
        grader(recipe).check([*subject.data.validation, *chain(*subject.data.eval.values())])
        return cls(subject, recipe.rlag, load_knowledge(recipe.rlag.knowledge))


def run_rlag(job: RlagJob, file: Path, resume: bool) -> str | None:
    """Returns the report for the terminal, on the main process."""
    recipe, data, ranks = job.subject.recipe, job.subject.data, join_ranks()
    check_prompt_lengths(recipe, (), data.all)
    last = job.spec.rounds(len(data.train))
    with watching_other_ranks(), ExitStack() as cleanup:
        folder, checkpoint, done = on_main(lambda: _open_folder(recipe, file, resume, last, cleanup))
        handover = Handover(on_main(lambda: check_data(data, checkpoint, job.knowledge)))
        logbook = cleanup.enter_context(Logbook.open(recipe, folder)) if ranks.is_main_process else None

        weights = checkpoint or starting_policy(recipe, data.train)
        transformers.set_seed(recipe.seed)
        with unsharded():
            model = load_policy(weights, recipe.lora, model_options(recipe))
        if recipe.share_prefixes:
            share_if_possible(model)
        chains, outcome = make_chains(recipe, (), model), grader(recipe)
        rlag = Rlag(model, chains, job.knowledge, job.spec, trainer_arguments(recipe)["bf16"])

        def answers(problems: Sequence[Problem]) -> list[dict[str, Any]]:
            replies = rlag.answer([problem.query for problem in problems])
            return [prediction(problem, each.rollout, outcome) for problem, each in zip(problems, replies, strict=True)]

        def evaluate(phase: str, update: int) -> None:
            for name, problems in data.eval.items():
                with handover.stopwatch.phase("evaluation"):
                    rows = [{"update": update, "phase": phase, "set": name} | row for row in answers(problems)]
                on_main(lambda rows=rows: folder.append(PREDICTIONS, rows))  # type: ignore[misc]

        def save(path: Path, update: int | None = None) -> None:
            model.save_pretrained(staging(path))
            chains.prompter.tokenizer.save_pretrained(staging(path))
            if update is not None:
                state = {"global_step": update, "stateful_callbacks": handover.kept()}
                (staging(path) / "trainer_state.json").write_text(json.dumps(state))
            publish(path)

        rounds = rlag.rounds([problem.query for problem in data.train], recipe.seed)
        if not done and recipe.data.eval_before:
            evaluate("before", 0)
        for update, queries in enumerate(rounds[done:], start=done + 1):
            with handover.stopwatch.phase("training"):
                series = rlag.learn(queries, (recipe.seed + update) % 2**32)
            if data.validation and update % (len(rounds) // job.spec.passes) == 0:
                series["eval_accuracy"] = summarise_predictions(answers(data.validation))["accuracy"]
            if logbook:
                logbook.tracker.log(update, series)
                save(folder.path / f"checkpoint-{update}", update)
                shutil.rmtree(folder.path / f"checkpoint-{update - 1}", ignore_errors=True)
        evaluate("after", len(rounds))
        if not logbook:
            return None

        save(folder.path / "final")
        facts = {"updates": len(rounds), "world_size": ranks.num_processes, **handover.stopwatch.read()}
        return logbook.conclude(held_out_results(folder, data.eval), facts, "closed-book")


def _open_folder(
    recipe: Recipe, file: Path, resume: bool, rounds: int, cleanup: ExitStack
) -> tuple[RunFolder, str | None, int]:
    """The folder, which is locked until `cleanup`, its last checkpoint, and how many rounds that has behind it."""
    if not resume:
        return cleanup.enter_context(RunFolder.begin(recipe.output_dir, file.stem, recipe.to_yaml())), None, 0
    folder = RunFolder.reopen(recipe.output_dir, file)
    cleanup.enter_context(folder.locked())
    checkpoint, done = folder.last_checkpoint()
    recipe.check_resumes(folder, {"rlag": {"passes"}})
    if done > rounds:
        raise UserError(f"{checkpoint} is past the last round. Raise rlag.passes.")
    folder.resume(recipe.to_yaml(), done)
    return folder, str(checkpoint), done
