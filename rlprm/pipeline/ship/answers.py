"""Answering questions that have no gold answers, with each step's score and evidence."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from rlprm.config.scorers import ScorerSpec
from rlprm.errors import UserError, writing
from rlprm.files.tables import table_text
from rlprm.knowledge.contexts import with_excerpts
from rlprm.models.loading import load_config
from rlprm.pipeline.loading import LoadedRecipe, frozen_policy
from rlprm.pipeline.stages import starting_policy
from rlprm.pipeline.trained import scorer_of
from rlprm.search.base import Method, ScoredStep, SearchResult, SearchSettings
from rlprm.search.engine import Engine
from rlprm.types import Problem

Answer = dict[str, Any]

_COLUMNS = ("id", "question", "answer", "lowest_score", "steps", "evidence", "context", "cut_off")
_FORMATS = (".jsonl", ".csv")


class Answerer:
    """The policy is prompted, and its tools answered, as in training."""

    def __init__(self, job: LoadedRecipe, scorer: ScorerSpec | None = None) -> None:
        self._recipe = recipe = job.recipe
        if recipe.environment:
            raise UserError(
                "This policy acts in an environment, and answers no questions. Measure it with `rlprm eval`."
            )
        weights = starting_policy(job)
        scorer = scorer or scorer_of(job, weights)
        self._engine = Engine(frozen_policy(recipe, weights, job.tools), scorer.open() if scorer else None, recipe.seed)
        self._config = load_config(weights, recipe.trainer.get("trust_remote_code", False))
        self.chains = self._engine.policy.chains

    def shortened(self, problems: Sequence[Problem], max_tokens: int | None = None) -> list[Problem]:
        """With contexts cut as in training. One that is still too long is refused."""
        problems = with_excerpts(problems, self._recipe.data.evidence, self._recipe.data.max_context_chars)
        self.check_lengths(problems, max_tokens)
        return problems

    def check_lengths(self, problems: Sequence[Problem], max_tokens: int | None) -> None:
        self.chains.prompter.check_lengths(problems, self._config, max_tokens or self.chains.sampling.max_tokens)

    def answer(
        self, problems: Sequence[Problem], samples: int = 1, seed: int | None = None, **sampling: Any
    ) -> Iterator[Answer]:
        """One sample is greedy by default. Among several, the PRM chooses, or else the majority."""
        engine, sampling = self._engine, ({"temperature": 0} if samples == 1 else {}) | sampling
        chains = replace(self.chains, sampling=replace(self.chains.sampling, **sampling))
        engine = replace(
            engine, policy=replace(engine.policy, chains=chains), seed=engine.seed if seed is None else seed
        )
        method: Method = "best_of_n" if engine.scorer else "majority"
        results = engine.search(problems, (method,), SearchSettings(n=samples))
        return (self._row(problem, result) for problem, (result,) in zip(problems, results, strict=True))

    def _row(self, problem: Problem, result: SearchResult) -> Answer:
        chosen, scores = result.chosen, [step.score for step in result.steps if step.score is not None]
        return {
            "id": problem.id,
            "question": problem.query.asked,
            "context": problem.query.context,
            "answer": chosen.answer,
            "response": "\n".join(chosen.texts) if self.chains.prompter.toolbox else chosen.response,
            "cut_off": chosen.state == "cut",
            "lowest_score": min(scores, default=None),
            "steps": list(map(_step, chosen.steps)),
            "tokens": result.cost.policy_tokens,
        }


def _step(step: ScoredStep) -> dict[str, Any]:
    evidence = [asdict(passage) for passage in step.evidence]
    return {"text": step.text, "score": step.score, "evidence": evidence} | (
        {"critique": step.critique} if step.critique else {}
    )


def check_destination(out: Path) -> None:
    if out.suffix.lower() not in _FORMATS:
        raise UserError(f"--out {out}: end its name with {' or '.join(_FORMATS)}.")
    if out.exists() or not out.parent.is_dir():
        raise UserError(f"--out {out}: {'it exists already' if out.exists() else 'no such folder'}. Choose another.")


def write_answers(answers: Iterable[Answer], out: Path) -> None:
    """Each as it comes, so that an interruption loses none."""
    is_table, header = out.suffix.lower() == ".csv", table_text(_COLUMNS, [])
    with writing(out, "Choose another --out."), out.open("xb", buffering=0) as file:
        file.write(header.encode("utf-8-sig") if is_table else b"")  # the mark is for Excel
        for answer in answers:
            text = (
                table_text(_COLUMNS, [_cells(answer)]).removeprefix(header) if is_table else json.dumps(answer) + "\n"
            )
            file.write(text.encode(errors="replace"))


def _cells(answer: Answer) -> list[Any]:
    numbered = list(enumerate(answer["steps"], start=1))
    steps = [
        f"{n}. {step['text']}" + ("" if step["score"] is None else f" [{step['score']:.2f}]") for n, step in numbered
    ]
    evidence = [f"{n}. [{each['id']}] {each['text']}" for n, step in numbered for each in step["evidence"]]
    cells = answer | {"steps": "\n".join(steps), "evidence": "\n".join(evidence)}
    if re.fullmatch(r"-\d+(\.\d+)?", cells["answer"] or ""):  # as text, it would be taken for a formula
        cells["answer"] = Decimal(cells["answer"])
    return [cells[column] for column in _COLUMNS]
