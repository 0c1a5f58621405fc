"""Steering a frozen policy with a scorer: for a recipe's problems, for one question, or from Python."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, get_args

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from more_itertools import chunked
from tqdm.auto import tqdm

from rlprm.client import EndpointSettings
from rlprm.config.recipe import SearchSpec, validate_recipe
from rlprm.config.resolve import read_recipe
from rlprm.config.scorers import load_scorer
from rlprm.errors import UserError, suggest
from rlprm.pipeline.loading import NO_DATA, LoadedRecipe, check_prompt_lengths, frozen_policy
from rlprm.pipeline.search.reports import describe_result, describe_summary, plot_curve, summarise
from rlprm.pipeline.stages import check_prm, ready_prm, starting_policy
from rlprm.rollout.grading import Grader
from rlprm.runs.folder import ANSWERS, PRMS, SCORER, RunFolder
from rlprm.runs.ranks import join_ranks, on_main, watching_other_ranks
from rlprm.runs.storage import cache_root, fingerprint
from rlprm.scorers.base import StepScorer
from rlprm.search.base import STEPWISE, UNSCORED, Branch, Method, SearchResult, SearchSettings
from rlprm.search.engine import Engine, Family, check_methods, families
from rlprm.settings import validate
from rlprm.types import SOLVED, Problem, Query, Rollout

_METHODS: tuple[Method, ...] = get_args(Method)
_TRAIL = ("steps", "pruned", "response")


class SearchJob:
    """All of it is checked before any weights load."""

    def __init__(self, job: LoadedRecipe) -> None:
        spec, has_tools = job.recipe.search or SearchSpec(), bool(job.tools)
        if job.recipe.environment and spec.methods != ["greedy"]:
            raise UserError("In an environment, only greedy episodes can be measured. Use `rlprm eval --samples 0`.")
        if spec.endpoint:
            spec.endpoint.key()
            if job.recipe.warm_start:
                raise UserError("An endpoint's policy cannot be warm-started. Set `warm_start` to null.")
        if scorer := None if spec.methods and set(spec.methods) <= set(UNSCORED) else job.recipe.scorer:
            check_prm(job, scorer)
        is_agent = bool(scorer and scorer.is_agent)
        left_out = {"beam" if is_agent else "agent", *STEPWISE * has_tools}
        methods = spec.methods or [each for each in (_METHODS if scorer else UNSCORED) if each not in left_out]
        check_methods(methods, scorer is not None, is_agent, has_tools)
        self._job = replace(job, recipe=job.recipe.model_copy(update={"search": spec}))
        self._spec, self._scorer, self._methods = spec, scorer, list(dict.fromkeys(methods))

    def answer(self, query: Query) -> str:
        """By the last of the methods, with the steps behind it."""
        check_prompt_lengths(self._job.recipe, self._job.tools, [Problem.unanswered(query)])
        self._make_stages()
        ((result,),) = self._engine.search([Problem.unanswered(query)], (self._methods[-1],), self._spec)
        return describe_result(query, result)

    def run(self) -> str | None:
        """Into a folder, in a way that survives interruption. The first rank returns the report."""
        job, problems = self._job, self._job.problems(self._spec.split)
        job.grader.check(problems)
        check_prompt_lengths(job.recipe, job.tools, problems)
        is_main = join_ranks().is_main_process
        with watching_other_ranks(), ExitStack() as held:
            folder = on_main(lambda: held.enter_context(self._open(problems[0])))
            self._make_stages(keep_in=folder if is_main else None)
            self._fill(folder, job.sets(self._spec.split))
            return self._conclude(folder, job.sets(self._spec.split)) if is_main else None

    @contextmanager
    def _open(self, first: Problem) -> Iterator[RunFolder]:
        with self._job.open_folder(["search.curve", "search.methods"], resumes_from=ANSWERS) as folder:
            if self._job.resumes:
                folder.resume(self._job.recipe.to_yaml())
                self._recover_prm(folder, first)
            (answers := folder.path / ANSWERS).touch()
            try:
                yield folder
            except UserError:
                if not answers.stat().st_size:  # so that a new folder is given back
                    answers.unlink()
                raise

    def _recover_prm(self, folder: RunFolder, first: Problem) -> None:
        """An unfinished search of release 0.1 has its PRM in the cache, and only its rows' digests tell which."""
        row = next(iter(folder.read(ANSWERS)), None)
        if row and self._scorer and not self._scorer.is_ready_made and PRMS + SCORER not in folder.stages():
            policy = fingerprint(starting_policy(self._job))
            for path in map(str, cache_root().glob("prm-*/")):
                scorer = self._scorer.model_copy(update={"path": path})
                if _digest([policy, scorer.fingerprint()], first) == row["inputs"]:
                    folder.keep(PRMS + SCORER, path)

    def _make_stages(self, keep_in: RunFolder | None = None) -> None:
        self._weights = starting_policy(self._job, keep_in)
        self._scorer = self._scorer and ready_prm(self._job, self._scorer, self._weights, keep_in)

    @cached_property
    def _engine(self) -> Engine:
        recipe, spec, scorer = self._job.recipe, self._spec, self._scorer.open() if self._scorer else None
        policy = frozen_policy(recipe, spec.endpoint or self._weights, self._job.tools)
        return Engine(policy.at(spec.temperature) if spec.temperature else policy, scorer, recipe.seed)

    def _passes(self) -> Iterator[tuple[Family, int]]:
        for n in dict.fromkeys([self._spec.n, *self._spec.curve]):
            yield from ((family, n) for family in families(self._methods, self._spec.budget) if family != ("greedy",))
        if "greedy" in self._methods:
            yield ("greedy",), 1

    def _fill(self, folder: RunFolder, sets: Mapping[str, Sequence[Problem]]) -> None:
        """Ranks take the problems in turn, and the first writes their rows in order."""
        ranks, (digests, done) = PartialState(), on_main(lambda: self._progress(folder, sets))
        for (family, n), (name, problems) in product(self._passes(), sets.items()):
            todo = [i for i in range(len(problems)) if any((name, i, method, n) not in done for method in family)]
            if not todo:
                continue
            own = [problems[i] for i in todo[ranks.process_index :: ranks.num_processes]]
            found = self._engine.search(own, family, self._spec.model_copy(update={"n": n}))
            title, is_quiet = f"{name}: {', '.join(family)} at {n}", not ranks.is_main_process
            for turn in chunked(tqdm(todo, title, unit="question", disable=is_quiet), ranks.num_processes):
                rows = [
                    {"set": name, "index": index, "method": method, "n": n, "inputs": digests[name, index]}
                    | _row(problems[index], result, self._job.grader)
                    for index in turn[ranks.process_index :][:1]
                    for method, result in zip(family, next(found), strict=True)
                    if (name, index, method, n) not in done
                ]
                if (rows := gather_object(rows)) and ranks.is_main_process:
                    folder.append(ANSWERS, rows)

    def _progress(self, folder: RunFolder, sets: Mapping[str, Sequence[Problem]]) -> tuple[dict[Any, str], ...]:
        """The digest of each problem's inputs, and those of the rows that the folder has."""
        models = [fingerprint(self._weights), self._scorer and self._scorer.fingerprint()]
        digests = {(name, i): _digest(models, each) for name, own in sets.items() for i, each in enumerate(own)}
        done = {(row["set"], row["index"], row["method"], row["n"]): row["inputs"] for row in folder.read(ANSWERS)}
        if any(digests.get(key[:2]) != digest for key, digest in done.items()):
            raise UserError(f"The problems, policy or scorer have changed since {folder.path} began. Start a new run.")
        return digests, done

    def _conclude(self, folder: RunFolder, sets: Mapping[str, Sequence[Problem]]) -> str:
        wanted = {(method, n) for family, n in self._passes() for method in family}
        kept = (row for row in folder.read(ANSWERS) if (row["method"], row["n"]) in wanted)
        rows = [{key: value for key, value in row.items() if key not in _TRAIL} for row in kept]
        by_set = {name: summarise([r for r in rows if r["set"] == name], self._methods, self._spec.n) for name in sets}
        first, *others = by_set
        summary = by_set[first] | {"other_sets": {name: by_set[name] for name in others}, "policy": self._weights}
        summary |= {"scorer": self._scorer and self._scorer.path, "threads": torch.get_num_threads()}
        summary["versions"] = {name: version(name) for name in ("rlprm", "torch", "transformers")}
        folder.write_summary(summary)
        if self._spec.curve:
            plot_curve(by_set[first]["curve"], folder.path / "curve.png")
        return "\n".join([*(describe_summary(name, own) for name, own in by_set.items()), f"Results: {folder.path}"])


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
        fields, _ = read_recipe({"model": str(model), "data": {"train": NO_DATA}, **keys}, {})
        recipe = validate_recipe(fields, "Searcher")
        served = None if endpoint is None else validate(EndpointSettings, endpoint, "Searcher: endpoint")
        opened = load_scorer(scorer) if isinstance(scorer, str | Path | Mapping) else scorer
        self._recipe = recipe
        self._engine = Engine(frozen_policy(recipe, served or recipe.model, ()), opened, recipe.seed)

    def search(self, questions: Sequence[str | Query], method: Method = "beam", **settings: Any) -> list[SearchResult]:
        """A result for each question. Keywords are the `SearchSettings`, such as `n` and `budget`."""
        if isinstance(questions, str | Query):
            raise UserError("Give the questions as a list, even if there is one.")
        if method not in _METHODS:
            raise UserError(f"There is no method '{method}'. {suggest(method, _METHODS)}")
        problems = [Problem.unanswered(Query(each) if isinstance(each, str) else each) for each in questions]
        check_prompt_lengths(self._recipe, (), problems)
        found = self._engine.search(problems, (method,), validate(SearchSettings, settings, "search"))
        return [result for (result,) in found]


def _digest(*inputs: object) -> str:
    return sha256(ascii(inputs).encode()).hexdigest()[:16]


def _row(problem: Problem, result: SearchResult, outcome: Grader) -> dict[str, Any]:
    """Gold is first looked at here, once the search is over."""

    def is_right(branch: Branch) -> bool:
        if problem.reference.answer == SOLVED:
            return branch.answer == SOLVED
        return branch.state == "finished" and outcome.grade(problem, Rollout((), branch.response)).correct

    branches = [result.chosen, *result.pruned]
    return {
        "id": problem.id,
        "question": problem.query.question,
        "gold": problem.reference.answer,
        "correct": is_right(result.chosen),
        "branches": len(branches),
        "right_branches": sum(map(is_right, branches)),
        **result.to_json(),
    }
