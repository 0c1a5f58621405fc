"""A recipe's policy and scorer, made ready to search."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from rlprm.client import EndpointSettings
from rlprm.errors import UserError, suggest
from rlprm.pipeline.job import check_prm
from rlprm.pipeline.places import Places
from rlprm.pipeline.policies import check_prompt_lengths, endpoint_policy, frozen_policy
from rlprm.pipeline.recipe import validate_recipe
from rlprm.pipeline.resolve import finish_recipe
from rlprm.pipeline.rewards import PrmSpec
from rlprm.pipeline.scorers import load_scorer
from rlprm.pipeline.search_spec import SearchSpec
from rlprm.pipeline.stages import ready_prm, starting_policy
from rlprm.pipeline.subjects import NO_DATA, Subject
from rlprm.runs.cache import fingerprint
from rlprm.scorers import StepScorer
from rlprm.search.branches import SearchResult
from rlprm.search.engine import Engine, check_methods
from rlprm.search.settings import STEPWISE, UNSCORED, Method, SearchSettings
from rlprm.types import Problem, Query, Reference
from rlprm.validation import validate

_METHODS: tuple[Method, ...] = get_args(Method)


@dataclass(frozen=True)
class SearchJob:
    """All of it is checked before any weights load."""

    subject: Subject
    spec: SearchSpec
    scorer: PrmSpec | None
    methods: Sequence[Method]

    @classmethod
    def of(cls, subject: Subject) -> "SearchJob":
        recipe, has_tools = subject.recipe, bool(subject.tools)
        spec = recipe.search or SearchSpec()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("A search runs in one process. For more GPUs, serve the policy and set search.endpoint.")
        if spec.endpoint:
            spec.endpoint.key()
            if recipe.warm_start:
                raise UserError("An endpoint's policy cannot be warm-started. Set `warm_start` to null.")
        scorer = spec.scorer or next((reward.prm for reward in recipe.rewards if reward.prm), None)
        if scorer := None if spec.methods and set(spec.methods) <= set(UNSCORED) else scorer:
            check_prm(scorer, subject.data.train)
        is_agent = bool(scorer and scorer.is_agent)
        left_out = {"beam" if is_agent else "agent", *STEPWISE * has_tools}
        methods = spec.methods or [each for each in (_METHODS if scorer else UNSCORED) if each not in left_out]
        check_methods(methods, scorer is not None, is_agent, has_tools)
        return cls(subject, spec, scorer, list(dict.fromkeys(methods)))

    @cached_property
    def stages(self) -> tuple[str, PrmSpec | None]:
        """The policy's weights and the scorer, which are made first if the cache lacks them."""
        recipe, problems = self.subject.recipe, self.subject.data.train
        weights = starting_policy(recipe, problems, self.subject.tools)
        return weights, self.scorer and ready_prm(self.scorer, recipe, weights, problems)

    def fingerprints(self) -> list[Any]:
        """What may change behind a recipe that stays the same."""
        weights, scorer = self.stages
        return [fingerprint(weights), scorer and scorer.fingerprint()]

    def engine(self) -> Engine:
        recipe, tools, (weights, ready) = self.subject.recipe, self.subject.tools, self.stages
        scorer = ready.open() if ready else None
        endpoint, temperature = self.spec.endpoint, self.spec.temperature
        policy = endpoint_policy(recipe, endpoint, tools) if endpoint else frozen_policy(recipe, weights, tools)
        return Engine(policy.at(temperature) if temperature else policy, scorer, recipe.seed)


class Searcher:
    """Answers questions with a frozen policy, steered by a step scorer.

    `model` is a hub name, or a model's or an adapter's folder. `scorer` is any `StepScorer`, or what `load_scorer`
    takes. With an `endpoint`, such as {"url": "http://127.0.0.1:8000/v1"}, only the model's tokenizer is loaded.
    Other keywords are recipe keys, such as `seed`, `system_prompt`, `steps` and `trainer={"temperature": 0.7}`.
    """

    def __init__(
        self,
        model: str | Path,
        scorer: StepScorer | str | Path | Mapping[str, Any] | None = None,
        *,
        endpoint: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> None:
        if unknown := set(keys) - (known := {"seed", "system_prompt", "steps", "trainer"}):
            raise UserError(f"Searcher takes no `{min(unknown)}`. {suggest(min(unknown), known)}")
        fields = finish_recipe({"model": str(model), "data": {"train": NO_DATA}, **keys}, {}, Places())
        recipe = validate_recipe(fields, "Searcher")
        served = None if endpoint is None else validate(EndpointSettings, endpoint, "Searcher: endpoint")
        opened = load_scorer(scorer) if isinstance(scorer, str | Path | Mapping) else scorer
        policy = endpoint_policy(recipe, served, ()) if served else frozen_policy(recipe, recipe.model, ())
        self._recipe, self._engine = recipe, Engine(policy, opened, recipe.seed)

    def search(self, questions: Sequence[str | Query], method: Method = "beam", **settings: Any) -> list[SearchResult]:
        """A result for each question. Keywords are the `SearchSettings`, such as `n` and `budget`."""
        if isinstance(questions, str | Query):
            raise UserError("Give the questions as a list, even if there is one.")
        if method not in _METHODS:
            raise UserError(f"There is no method '{method}'. {suggest(method, _METHODS)}")
        problems = [asked(Query(each) if isinstance(each, str) else each) for each in questions]
        check_prompt_lengths(self._recipe, (), problems)
        found = self._engine.search(problems, (method,), validate(SearchSettings, settings, "search"))
        return [result for (result,) in found]


def asked(query: Query) -> Problem:
    return Problem("question", query, Reference(""))
