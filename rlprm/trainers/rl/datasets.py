"""A trainer's datasets, read as problems."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

from trl import GRPOConfig

from rlprm.errors import UserError
from rlprm.files.records import is_blank
from rlprm.rollout.environments import Environments
from rlprm.tasks.readers import problem_from_row
from rlprm.tasks.readers.plain import find_key, mapped, names_of, normalise
from rlprm.trainers.rl.inputs import micro_batches_per_generation
from rlprm.types import Problem, Query, Reference

Rows = Iterable[Problem | Mapping[str, Any]]

_GOLD_COLUMNS = {*names_of("answer"), "answer_aliases", "reward_model"}


def training_rows(rows: Rows | None, args: GRPOConfig, has_environment: bool = False) -> Rows | None:
    """A stream is read as far as the run can use it. An environment that makes up its own tasks needs no rows."""
    if rows is None and has_environment:
        if args.max_steps <= 0:
            raise UserError("With an environment and no train_dataset, nothing says how long to train. Set max_steps.")
        return [{}] * (args.generation_batch_size // args.num_generations)
    if rows is None or isinstance(rows, Sized):
        return rows
    if args.max_steps <= 0:
        raise UserError("train_dataset is a stream, whose length is unknown. Set trainer.max_steps.")
    generations = ceil(args.max_steps * args.gradient_accumulation_steps / micro_batches_per_generation(args))
    return islice(rows, generations * args.generation_batch_size // args.num_generations)


def as_problems(
    rows: Rows | None, name: str, graded: bool = True, held_out: bool = False, environments: Environments | None = None
) -> list[Problem]:
    """Problems pass through. Rows hold `question` and `answer`, or TRL's `prompt` with any other columns.

    Unless the answer checker is to grade them, the columns beside a `prompt` may mean anything, and are never refused.
    Only `answer` is then read as gold; or, to measure accuracy on `held_out` rows, any of its usual names.
    """
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | str) or not (rows := list(rows)):
        raise UserError(f"{name} must be a Dataset, an IterableDataset or a list, and must have rows.")
    read = partial(
        _from_row, graded=graded and not environments, held_out=held_out or graded, may_be_blank=bool(environments)
    )
    problems = [
        row if isinstance(row, Problem) else read(row, f"{name}, row {n}") for n, row in enumerate(rows, start=1)
    ]
    return environments.posed(problems, by_gold=graded) if environments else problems


def _from_row(row: Mapping[str, Any], where: str, graded: bool, held_out: bool, may_be_blank: bool) -> Problem:
    if may_be_blank and "prompt" not in row and "question" not in row:
        return Problem(where, Query(""), Reference(""), row)
    if "prompt" not in row:
        fields = mapped(row, {}, where)
        return problem_from_row(
            fields, where, answer_column="" if graded or find_key(fields, "answer", where) else None
        )
    prompt = row["prompt"]
    question = prompt if isinstance(prompt, str) else next(iter(_user_texts(prompt)[-1:]), None)
    if not isinstance(question, str) or not (question or may_be_blank):
        raise UserError(f"{where}: `prompt` must be text, or chat messages whose last user message is text.")
    # The columns stay as they are for reward functions, whatever is read from them here.
    with suppress(*() if graded else (UserError,)):
        if find_key(gold := _gold_columns(row, where), "answer", where) and (graded or held_out or "answer" in row):
            read = problem_from_row({"question": question, **gold}, where)
            return Problem(where, read.query, read.reference, row)
    return Problem(where, Query(question), Reference(""), row)


def _gold_columns(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Those that decide what is right. Options count only where they are listed one by one."""
    gold = {key: value for key, value in row.items() if normalise(key) in _GOLD_COLUMNS}
    listed = {key: value for key, value in row.items() if isinstance(value, list | tuple | Mapping)}
    gold |= {key: value for key, value in listed.items() if normalise(key) in names_of("options")}
    return mapped({key: value for key, value in gold.items() if not is_blank(value)}, {}, where)


def _user_texts(messages: Any) -> list[Any]:
    return [m.get("content") for m in messages or () if isinstance(m, Mapping) and m.get("role") == "user"]
