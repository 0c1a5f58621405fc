"""`rlprm data check`: what is worth knowing about datasets before training on them."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from statistics import median_low
from typing import Self

from more_itertools import always_iterable, map_reduce, sliced

from rlprm.config.data import DataSettings, load_datasets
from rlprm.config.resolve import read_recipe
from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.settings import validate
from rlprm.tasks.answers import extract_answer, grade
from rlprm.tasks.answers.spans import gold_letter
from rlprm.tasks.answers.wording import plain
from rlprm.types import Answer, Problem

logger = logging.getLogger(__name__)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHOWN, _BATCH = 5, 1000
_MOST_WORDS = 15  # a longer answer is right only word for word, which no policy will manage

Measure = Callable[[list[str]], list[int]]


@dataclass(frozen=True)
class Lengths:
    median: int
    percentile_95: int
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Lengths":
        ordered = sorted(lengths)
        return cls(median_low(ordered), ordered[int(0.95 * len(ordered))], ordered[-1])

    def __str__(self) -> str:
        return f"median {self.median:,}, 95% within {self.percentile_95:,}, longest {self.longest:,}"


@dataclass(frozen=True)
class SetReport:
    rows: int
    with_steps: int
    files: dict[str, int]
    """Those that reports were read from, each with its number of rows."""
    without_report: list[str]
    """The ids of rows that have no context, though they name a document or other rows have a file."""
    prompt_lengths: Lengths
    solution_lengths: Lengths
    unreadable_answers: dict[str, str]
    """By id, with the reason."""
    duplicates: list[list[str]]
    """The ids of each question that stands more than once."""
    conflicts: list[list[str]]
    """Those of the duplicates whose answers differ."""


@dataclass(frozen=True)
class Overlap:
    first: str
    second: str
    by_question: list[str]
    """The ids of the second set's problems that the first has too."""
    by_document: list[str]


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
            yield f"  prompts: {found.prompt_lengths}"
            yield f"  gold solutions: {found.solution_lengths}"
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


def inspect_set(problems: Sequence[Problem], measure: Measure) -> SetReport:
    repeated = [group for group in map_reduce(problems, _question).values() if len(group) > 1]
    reasons = {each.id: _why_unreadable(each.reference.answer, (*each.query.options.items(),)) for each in problems}
    files = Counter(str(each.file) for each in problems if each.file)
    bare = (each for each in problems if not each.query.context and not _given_prompt(each))
    return SetReport(
        rows=len(problems),
        with_steps=sum(bool(each.reference.steps) for each in problems),
        files=dict(files),
        without_report=[each.id for each in bare if files or each.query.document],
        prompt_lengths=Lengths.of(measure(list(map(prompt_text, problems)))),
        solution_lengths=Lengths.of(measure(["\n".join(each.reference.solution) for each in problems])),
        unreadable_answers={name: reason for name, reason in reasons.items() if reason},
        duplicates=[[each.id for each in group] for group in repeated],
        conflicts=[[each.id for each in group] for group in repeated if len(set(map(_gold, group))) > 1],
    )


def overlaps(sets: Mapping[str, Sequence[Problem]]) -> list[Overlap]:
    def shared(first: str, second: str, key: Callable[[Problem], Hashable]) -> list[str]:
        seen = set(filter(None, map(key, sets[first])))
        return [problem.id for problem in sets[second] if key(problem) in seen]

    return [Overlap(*pair, shared(*pair, _question), shared(*pair, _document)) for pair in combinations(sets, 2)]


def _folded(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip("?. ")


def _question(problem: Problem) -> Hashable:
    """The same words on another report are another question; with its options in another order, they are not."""
    query = problem.query
    options = frozenset(map(_folded, query.options.values()))
    return _folded(_given_prompt(problem) or query.question), _folded(query.context), options


def _document(problem: Problem) -> str:
    return _folded(str(problem.file or problem.query.document or problem.query.context))


def _gold(problem: Problem) -> str:
    answer = problem.reference.answer
    return _folded(problem.query.options.get(answer, answer) if isinstance(answer, str) else "; ".join(sorted(answer)))


def _given_prompt(problem: Problem) -> str:
    if isinstance(prompt := problem.columns.get("prompt"), str):
        return prompt
    messages = prompt if isinstance(prompt, list) else ()
    return "\n".join(str(message.get("content")) for message in messages if isinstance(message, Mapping))


def prompt_text(problem: Problem) -> str:
    """Without the system prompt and the chat template."""
    return _given_prompt(problem) or "\n\n".join(filter(None, [problem.query.context, problem.query.asked]))


@lru_cache(maxsize=4096)
def _why_unreadable(gold: Answer, options: tuple[tuple[str, str], ...]) -> str | None:
    if not gold:
        return None
    if options and isinstance(gold, str):
        is_option = gold_letter(plain(gold), dict(options)) in dict(options)
        return None if is_option else f"{gold!r:.60} is none of its options"
    spans = [extract_answer(span) or span for span in always_iterable(gold)]
    if not grade(f"Answer: {'; '.join(spans)}", gold).correct:
        return f"{gold!r:.60} is marked wrong against itself"
    if any(len(span.split()) > _MOST_WORDS for span in spans):
        return f"{gold!r:.60} has over {_MOST_WORDS} words, and only those very words would pass"
    return None


def _measure(model: str | None) -> tuple[str, Measure]:
    from rlprm.models.loading import load_tokenizer

    try:
        tokenizer = load_tokenizer(model or _DEFAULT_MODEL)
    except UserError as error:
        logger.warning("%s Lengths are counted in characters; --model names another tokenizer.", error)
        return "characters", lambda texts: list(map(len, texts))

    def measure(texts: list[str]) -> list[int]:
        batches = sliced([text.encode(errors="replace").decode() for text in texts], _BATCH)
        encoded = (tokenizer(batch, add_special_tokens=False, verbose=False) for batch in batches)
        return [len(ids) for batch in encoded for ids in batch.input_ids]

    return f"tokens of {model or _DEFAULT_MODEL}", measure


def _some(names: Sequence[str]) -> str:
    return f"{len(names):,} ({', '.join(names[:_SHOWN])}{', ...' * (len(names) > _SHOWN)})" if names else "0"
