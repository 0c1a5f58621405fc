"""Training data for a PRM: gold derivations, most of them with one planted error."""

from collections.abc import Sequence
from itertools import cycle, islice
from random import Random

from rlprm.errors import UserError
from rlprm.labelling.derivations import Derivation
from rlprm.labelling.solutions import about_problem
from rlprm.tasks.answers import grade
from rlprm.tasks.generated.case import Case, is_generated
from rlprm.tasks.generated.mistakes import plant_mistake
from rlprm.types import LabelledTrace, Problem, Trace

CLEAN_SHARE = 0.2


def corrupted_traces(problems: Sequence[Problem], count: int, seed: int) -> list[LabelledTrace]:
    """Whole solutions, answer line included, labelled True before their error, False at it and None after it.

    Later steps carry the wrong value forward. Problems that cannot be corrupted are passed over altogether: as clean
    traces only, they would teach a PRM that their kind of step is always right.
    """
    usable = list(filter(is_corruptible, problems))
    if not usable:
        raise UserError(
            f"None of the {len(problems)} problems has gold steps with arithmetic to corrupt. Use generated finance "
            "problems, FinQA, TAT-QA or GSM8K, or give rows `steps` such as '812 - 790 = 22' that end in the answer."
        )
    rng = Random(seed)
    rng.shuffle(usable)
    return [
        _clean(problem) if rng.random() < CLEAN_SHARE else corrupted_trace(problem, rng)
        for problem in islice(cycle(usable), count)
    ]


def is_corruptible(problem: Problem) -> bool:
    return is_generated(problem) or Derivation(problem).is_corruptible


def _clean(problem: Problem) -> LabelledTrace:
    steps = problem.reference.solution
    return LabelledTrace(
        Trace(problem.query, steps),
        (True,) * len(steps),
        (None,) * len(steps),
        outcome=True,
        about=about_problem(problem),
    )


def corrupted_trace(problem: Problem, rng: Random) -> LabelledTrace:
    if is_generated(problem):
        steps, position, error = plant_mistake(Case.of(problem), rng)
    else:
        steps, position, error = Derivation(problem).plant_mistake(rng)
    after = (None,) * (len(steps) - position - 1)
    labels = (*(True,) * position, False, *after)
    errors = (*(None,) * position, error, *after)
    outcome = grade(steps[-1], problem.reference.answer, question=problem.query.question).correct
    return LabelledTrace(
        Trace(problem.query, tuple(steps)), labels, errors, outcome=outcome, about=about_problem(problem)
    )
