"""What is worth knowing about datasets before training on them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from statistics import median_low

from more_itertools import always_iterable, map_reduce

from rlprm.tasks.answers import extract_answer, grade
from rlprm.tasks.answers.spans import gold_letter
from rlprm.tasks.answers.wording import plain
from rlprm.types import Answer, Problem

_MOST_WORDS = 15  # a longer answer is right only word for word, which no policy will manage


@dataclass(frozen=True)
class Lengths:
    median: int
    percentile_95: int
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Lengths":
        ordered = sorted(lengths)
        return cls(median_low(ordered), ordered[int(0.95 * len(ordered))], ordered[-1])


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


def inspect_set(problems: Sequence[Problem], measure: Callable[[list[str]], list[int]]) -> SetReport:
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
