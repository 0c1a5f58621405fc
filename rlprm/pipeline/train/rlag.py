"""A whole RLAG run: rounds of training, with closed-book accuracy before and after."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from rlprm.config.recipe import model_options, trackers, trainer_arguments
from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.models.attention import share_if_possible
from rlprm.models.loading import load_policy, unsharded
from rlprm.pipeline.loading import LoadedRecipe, check_prompt_lengths, make_chains
from rlprm.pipeline.stages import starting_policy
from rlprm.pipeline.train.logbook import Logbook
from rlprm.runs.ranks import join_ranks, watching_other_ranks
from rlprm.runs.storage import staged
from rlprm.trainers.rl.evaluation import prediction, summarise_predictions
from rlprm.trainers.supervised.rlag import Rlag
from rlprm.types import Problem

_OF_RL = ("tools", "tree", "search", "budget", "early_stopping_patience", "resample_flat")


class RlagJob:
    """All of it is checked before any weights load."""

    def __init__(self, job: LoadedRecipe) -> None:
        assert job.recipe.rlag is not None
        if unused := [key for key in _OF_RL if getattr(job.recipe, key)]:
            raise UserError(f"RLAG has no use for `{unused[0]}`. Remove it.")
        trackers(job.recipe)  # which refuses one that is not installed
        job.grader.check(job.data.all[len(job.data.train) :])
        self._job, self._spec, self._knowledge = job, job.recipe.rlag, load_knowledge(job.recipe.rlag.knowledge)

    def run(self) -> str | None:
        """Returns the report for the terminal, on the main process."""
        job, recipe, data, ranks = self._job, self._job.recipe, self._job.data, join_ranks()
        check_prompt_lengths(recipe, (), data.all)
        with watching_other_ranks(), Logbook(job, self._knowledge) as logbook:
            checkpoint, done = logbook.open(may_change=["rlag.passes"])
            if done > self._spec.rounds(len(data.train)):
                raise UserError(f"{checkpoint} is past the last round. Raise rlag.passes.")
            folder, tracker = logbook.folder.path, logbook.start_tracking() if logbook.is_main else None
            self._load(checkpoint or starting_policy(job, logbook.folder if logbook.is_main else None))

            rounds = self._rlag.rounds([problem.query for problem in data.train], recipe.seed)
            logbook.evaluate("before", done, self._answer)
            for update, queries in enumerate(rounds[done:], start=done + 1):
                with logbook.stopwatch.phase("training"):
                    metrics = self._rlag.learn(queries, (recipe.seed + update) % 2**32)
                if data.validation and update % (len(rounds) // self._spec.passes) == 0:
                    metrics["eval_accuracy"] = summarise_predictions(self._answer(data.validation))["accuracy"]
                if tracker:
                    tracker.log(update, metrics)
                    state = {"global_step": update, "stateful_callbacks": logbook.handover()}
                    self._save(folder / f"checkpoint-{update}", state)
                    shutil.rmtree(folder / f"checkpoint-{update - 1}", ignore_errors=True)
            logbook.evaluate("after", len(rounds), self._answer)
            if not logbook.is_main:
                return None
            self._save(folder / "final")
            return logbook.conclude({"updates": len(rounds), "world_size": ranks.num_processes}, "closed-book")

    def _load(self, weights: str) -> None:
        recipe = self._job.recipe
        transformers.set_seed(recipe.seed)
        with unsharded():
            self._model = load_policy(weights, recipe.lora, model_options(recipe))
        if recipe.share_prefixes:
            share_if_possible(self._model)
        self._chains = make_chains(recipe, (), self._model)
        self._rlag = Rlag(self._model, self._chains, self._knowledge, self._spec, trainer_arguments(recipe)["bf16"])

    def _answer(self, problems: Sequence[Problem]) -> list[dict[str, Any]]:
        replies = zip(problems, self._rlag.answer([problem.query for problem in problems]), strict=True)
        return [prediction(problem, reply.rollout, self._job.grader) for problem, reply in replies]

    def _save(self, path: Path, state: dict[str, Any] | None = None) -> None:
        with staged(path) as folder:
            self._model.save_pretrained(folder)
            self._chains.prompter.tokenizer.save_pretrained(folder)
            if state:
                (folder / "trainer_state.json").write_text(json.dumps(state))
