"""The registry of problem generators. Other code asks here, and knows no generator's domain or format."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from rlprm.errors import UserError
from rlprm.settings import Settings
from rlprm.tasks.finance import FinanceSettings, MathsSettings, MedicineSettings, check_steps, generate_problems
from rlprm.tasks.finance.mistakes import plant_mistake
from rlprm.types import Problem, Split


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
