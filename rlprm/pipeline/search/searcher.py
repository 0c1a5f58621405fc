"""Guided search, from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from rlprm.client import EndpointSettings
from rlprm.config.paths import RecipePaths
from rlprm.config.recipe import validate_recipe
from rlprm.config.resolve import finish_recipe
from rlprm.config.scorers import load_scorer
from rlprm.errors import UserError, suggest
from rlprm.pipeline.loading import NO_DATA
from rlprm.pipeline.policies import check_prompt_lengths, endpoint_policy, frozen_policy
from rlprm.scorers.base import StepScorer
from rlprm.search.base import Method, SearchResult, SearchSettings
from rlprm.search.engine import Engine
from rlprm.types import Problem, Query, Reference
from rlprm.validation import validate

_METHODS: tuple[Method, ...] = get_args(Method)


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
        fields = finish_recipe({"model": str(model), "data": {"train": NO_DATA}, **keys}, {}, RecipePaths())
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
