"""A recipe's policy and scorer, made ready to search."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import torch
from tqdm.auto import tqdm

from rlprm.config.recipe import Recipe, SearchSpec
from rlprm.config.rewards import PrmSpec, check_prm
from rlprm.errors import UserError
from rlprm.pipeline.loading import LoadedRecipe
from rlprm.pipeline.policies import check_prompt_lengths, endpoint_policy, frozen_policy, grader
from rlprm.pipeline.search.reports import describe_result, describe_summary, plot_curve, summarise
from rlprm.pipeline.search.searcher import asked
from rlprm.pipeline.stages import ready_prm, starting_policy
from rlprm.rollout.grading import Grader
from rlprm.runs.cache import fingerprint
from rlprm.runs.folder import ANSWERS, RunFolder
from rlprm.search.base import STEPWISE, UNSCORED, Branch, Method, SearchResult
from rlprm.search.engine import Engine, Family, check_methods, families
from rlprm.types import Problem, Query, Rollout


@dataclass(frozen=True)
class SearchJob:
    """All of it is checked before any weights load."""

    subject: LoadedRecipe
    spec: SearchSpec
    scorer: PrmSpec | None
    methods: Sequence[Method]

    @classmethod
    def of(cls, subject: LoadedRecipe) -> "SearchJob":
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
            check_prm(scorer, scorer.problems_to_label(recipe.data, subject.data.train))
        is_agent = bool(scorer and scorer.is_agent)
        left_out = {"beam" if is_agent else "agent", *STEPWISE * has_tools}
        methods = spec.methods or [each for each in (get_args(Method) if scorer else UNSCORED) if each not in left_out]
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


Key = tuple[str, int, str, int]
"""A row's set, place in it, method and `n`."""


def answer_question(job: SearchJob, query: Query) -> str:
    """By the last of the job's methods."""
    check_prompt_lengths(job.subject.recipe, job.subject.tools, [asked(query)])
    ((result,),) = job.engine().search([asked(query)], (job.methods[-1],), job.spec)
    return describe_result(query, result)


def run_search(job: SearchJob, file: Path, resume: bool) -> str:
    """`file` is where the recipe came from. Returns the report for the terminal."""
    recipe = job.subject.recipe.model_copy(update={"search": job.spec})
    sets, outcome = job.subject.sets(job.spec.split), grader(recipe)
    outcome.check(problems := list(chain(*sets.values())))
    check_prompt_lengths(recipe, job.subject.tools, problems)
    with (_reopen if resume else _begin)(recipe, file) as folder:
        _fill(folder, job, sets, outcome)
        return _conclude(folder, job, sets)


def _conclude(folder: RunFolder, job: SearchJob, sets: Mapping[str, Sequence[Problem]]) -> str:
    wanted = {(method, n) for family, n in _passes(job) for method in family}
    rows = [_without_trail(row) for row in folder.read(ANSWERS) if (row["method"], row["n"]) in wanted]
    by_set = {name: summarise([row for row in rows if row["set"] == name], job.methods, job.spec.n) for name in sets}
    first, *others = by_set
    weights, scorer = job.stages
    about: dict[str, Any] = {"policy": weights, "scorer": scorer and scorer.path, "threads": torch.get_num_threads()}
    about["versions"] = {name: version(name) for name in ("rlprm", "torch", "transformers")}
    folder.write_summary({**by_set[first], "other_sets": {name: by_set[name] for name in others}, **about})
    if job.spec.curve:
        plot_curve(by_set[first]["curve"], folder.path / "curve.png")
    return "\n".join([*(describe_summary(name, own) for name, own in by_set.items()), f"Results: {folder.path}"])


def _passes(job: SearchJob) -> Iterator[tuple[Family, int]]:
    for n in dict.fromkeys([job.spec.n, *job.spec.curve]):
        yield from ((family, n) for family in families(job.methods, job.spec.budget) if family != ("greedy",))
    if "greedy" in job.methods:
        yield ("greedy",), 1


def _fill(folder: RunFolder, job: SearchJob, sets: Mapping[str, Sequence[Problem]], outcome: Grader) -> None:
    folder.drop_torn_row(ANSWERS)
    searchers = job.fingerprints()
    digests = {(name, i): _digest(searchers, each) for name, own in sets.items() for i, each in enumerate(own)}
    done: dict[Key, str] = {(r["set"], r["index"], r["method"], r["n"]): r["inputs"] for r in folder.read(ANSWERS)}
    if any(digests.get(key[:2]) != digest for key, digest in done.items()):
        raise UserError(f"The problems, policy or scorer have changed since {folder.path} was begun. Start a new run.")
    engine: Engine | None = None
    for family, n in _passes(job):
        for name, problems in sets.items():
            todo = [i for i in range(len(problems)) if any((name, i, method, n) not in done for method in family)]
            if not todo:
                continue
            engine = engine or job.engine()
            found = engine.search([problems[index] for index in todo], family, job.spec.model_copy(update={"n": n}))
            progress = tqdm(found, f"{name}: {', '.join(family)} at {n}", len(todo), unit="question")
            for results, index in zip(progress, todo, strict=True):
                rows = [
                    {"set": name, "index": index, "method": method, "n": n, "inputs": digests[name, index]}
                    | _row(problems[index], result, outcome)
                    for method, result in zip(family, results, strict=True)
                    if (name, index, method, n) not in done
                ]
                folder.append(ANSWERS, rows)


def _digest(*inputs: object) -> str:
    return sha256(ascii(inputs).encode()).hexdigest()[:16]


def _row(problem: Problem, result: SearchResult, outcome: Grader) -> dict[str, Any]:
    """Gold is first looked at here, once the search is over."""

    def is_right(branch: Branch) -> bool:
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


def _without_trail(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in ("steps", "pruned", "response")}


@contextmanager
def _begin(recipe: Recipe, file: Path) -> Iterator[RunFolder]:
    with RunFolder.begin(recipe.output_dir, file.stem, recipe.to_yaml(), ANSWERS) as folder:
        (answers := folder.path / ANSWERS).touch()
        try:
            yield folder
        except UserError:
            if not answers.stat().st_size:
                answers.unlink()
            raise


@contextmanager
def _reopen(recipe: Recipe, file: Path) -> Iterator[RunFolder]:
    folder = RunFolder.reopen(recipe.output_dir, file)
    if not (folder.path / ANSWERS).exists():
        raise UserError(f"{folder.path} holds no search to go on from. Start a new run, without --resume.")
    with folder.locked():
        recipe.check_resumes(folder, {"search": {"methods", "curve"}})
        folder.resume(recipe.to_yaml())
        yield folder
