"""Problems that are made and not read: the registry of generators, and quizzes on a knowledge base."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import term_of
from rlprm.settings import Settings
from rlprm.tasks.finance import FinanceSettings, MathsSettings, MedicineSettings, check_steps, generate_problems
from rlprm.tasks.finance.mistakes import plant_mistake
from rlprm.types import Passage, Problem, Query, Reference, Split

_LETTERS = "ABCD"
_WORDINGS = {"train": "How is {} defined?", "validation": "What does {} mean?", "eval": "Give the definition of {}."}


class Generator(NamedTuple):
    generate: Callable[[Any, Split, int], list[Problem]]
    """From its settings, a split and a size. Each problem's `truth["task"]` is the generator's name."""
    check_steps: Callable[[Problem, Sequence[str]], list[str | None]]
    plant_mistake: Callable[[Problem, Random], tuple[list[str], int, str]]
    """The lines of a solution with one mistake, its index and its type."""


class GeneratorSections(Settings):
    """The keys of a recipe's `data` that set the generators, by their names."""

    finance: FinanceSettings = FinanceSettings()
    """This and the next two set the generator. Its problems do not depend on `seed`."""
    medicine: MedicineSettings = MedicineSettings()
    maths: MathsSettings = MathsSettings()


GENERATORS = dict.fromkeys(GeneratorSections.model_fields, Generator(generate_problems, check_steps, plant_mistake))


def is_generated(problem: Problem) -> bool:
    return str(problem.reference.truth.get("task")) in GENERATORS


def generator_of(problem: Problem) -> Generator:
    if not is_generated(problem):
        raise UserError(f"Problem '{problem.id}' has no exact step truth. Use generated problems.")
    return GENERATORS[problem.reference.truth["task"]]


def step_errors(problem: Problem, steps: Sequence[str]) -> list[str | None]:
    """Each step's error type, or None where it is right."""
    return generator_of(problem).check_steps(problem, steps)


def quiz(passages: Sequence[Passage], split: Split) -> list[Problem]:
    """A question for each passage that starts "Term = ..." or "Term: ...". The options are first sentences.

    Every split asks about every term, in its own wording and beside its own wrong options.
    """
    entries = {}
    for passage in passages:
        if term := term_of(passage.text):
            sign, definition = (rest := passage.text.lstrip()[len(term) :].lstrip())[0], rest[1:].partition(". ")[0]
            entries[passage.id] = term, sign, definition.strip().removesuffix(".")
    everything = sorted({definition for _, _, definition in entries.values()})
    if len(everything) < len(_LETTERS):
        raise UserError(f'A quiz needs {len(_LETTERS)} passages that start "Term = ..." or "Term: ...". Add some.')
    # Formulas stand beside formulas, and prose beside prose, where there are enough.
    alike = {sign: sorted({text for _, own, text in entries.values() if own == sign}) for sign in "=:"}
    rng, problems = Random(split), []
    for name, (term, sign, definition) in entries.items():
        drawn = rng.sample(alike[sign] if len(alike[sign]) >= len(_LETTERS) else everything, len(_LETTERS))
        options = [text for text in drawn if text != definition][: len(_LETTERS) - 1]
        options.insert(place := rng.randrange(len(_LETTERS)), definition)
        query = Query(_WORDINGS[split].format(term), options=dict(zip(_LETTERS, options, strict=True)))
        problems.append(Problem(f"{split}-{name}", query, Reference(_LETTERS[place])))
    return rng.sample(problems, len(problems))
