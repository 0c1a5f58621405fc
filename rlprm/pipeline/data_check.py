"""What `rlprm data check` does."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from more_itertools import sliced

from rlprm.config.data import DataSettings, load_datasets
from rlprm.config.resolve import read_recipe
from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.tasks.inspection import Lengths, Overlap, SetReport, inspect_set, overlaps
from rlprm.types import Problem
from rlprm.validation import validate

logger = logging.getLogger(__name__)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHOWN, _BATCH = 5, 1000

Measure = Callable[[list[str]], list[int]]


@dataclass(frozen=True)
class DataCheck:
    unit: str
    sets: dict[str, SetReport]
    overlaps: list[Overlap]

    @classmethod
    def of(cls, sets: Mapping[str, Sequence[Problem]], model: str | None) -> Self:
        unit, measure = _measure(model)
        return cls(unit, {name: inspect_set(problems, measure) for name, problems in sets.items()}, overlaps(sets))

    def describe(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"Lengths are in {self.unit}, without the system prompt and the chat template."
        for name, found in self.sets.items():
            yield f"{name}: {found.rows:,} rows, {found.with_steps:,} with gold steps"
            if found.files:
                names = [Path(file).name for file in found.files]
                yield f"  files whose relevant parts are in {sum(found.files.values()):,} prompts: {_some(names)}"
            if found.without_report:
                yield f"  rows that are asked with no report: {_some(found.without_report)}"
            yield f"  prompts: {_quantiles(found.prompt_lengths)}"
            yield f"  gold solutions: {_quantiles(found.solution_lengths)}"
            yield f"  answers that the checker cannot read: {len(found.unreadable_answers):,}"
            yield from (f"    {name}: {why}" for name, why in [*found.unreadable_answers.items()][:_SHOWN])
            yield f"  duplicated questions: {_some([' = '.join(ids[:_SHOWN]) for ids in found.duplicates])}"
            if found.conflicts:
                yield f"    with different answers: {_some([' = '.join(ids[:_SHOWN]) for ids in found.conflicts])}"
        for each in self.overlaps:
            yield f"Overlap: rows of {each.second} that share with {each.first}"
            yield f"  a question: {_some(each.by_question)}"
            yield f"  a source document: {_some(each.by_document)}"


def recipe_sets(recipe: str) -> tuple[dict[str, list[Problem]], str | None]:
    """Its splits, and its model."""
    fields, paths = read_recipe(recipe, {})
    data = load_datasets(paths.locate(validate(DataSettings, fields.get("data") or {}, f"{recipe}: data")))
    train = [*{id(problem): problem for problem in data.train}.values()]  # a weighted mixture repeats some
    sets = {"train": train, "validation": data.validation, **{f"eval '{k}'": own for k, own in data.eval.items()}}
    model = fields.get("model") and paths.find_data(str(fields["model"]))
    return {name: problems for name, problems in sets.items() if problems}, model


def _measure(model: str | None) -> tuple[str, Measure]:
    from rlprm.models.loading import load_tokenizer

    try:
        tokenizer = load_tokenizer(model or _DEFAULT_MODEL)
    except UserError as error:
        logger.warning("%s Lengths are counted in characters; --model names another tokenizer.", error)
        return "characters", lambda texts: list(map(len, texts))

    def measure(texts: list[str]) -> list[int]:
        batches = sliced([text.encode(errors="replace").decode() for text in texts], _BATCH)
        return [
            len(ids) for own in batches for ids in tokenizer(own, add_special_tokens=False, verbose=False).input_ids
        ]

    return f"tokens of {model or _DEFAULT_MODEL}", measure


def _quantiles(lengths: Lengths) -> str:
    return f"median {lengths.median:,}, 95% within {lengths.percentile_95:,}, longest {lengths.longest:,}"


def _some(names: Sequence[str]) -> str:
    return f"{len(names):,} ({', '.join(names[:_SHOWN])}{', ...' * (len(names) > _SHOWN)})" if names else "0"
