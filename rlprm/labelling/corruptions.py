"""Training data for a PRM: gold derivations, most of them with one planted error."""

from collections.abc import Sequence
from itertools import cycle, islice
from random import Random

from rlprm.errors import UserError
from rlprm.labelling import about_problem, with_first_error
from rlprm.tasks.answers import grade
from rlprm.tasks.derivations import Derivation
from rlprm.tasks.generated import generator_of, is_generated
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
            f"None of the {len(problems)} problems has gold steps with arithmetic to corrupt. Use generated "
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


def corrupted_trace(problem: Problem, rng: Random) -> LabelledTrace:
    if is_generated(problem):
        steps, position, error = generator_of(problem).plant_mistake(problem, rng)
    else:
        steps, position, error = Derivation(problem).plant_mistake(rng)
    outcome = grade(steps[-1], problem.reference.answer, question=problem.query.question).correct
    trace = Trace(problem.query, tuple(steps))
    return with_first_error(trace, position, error, outcome=outcome, about=about_problem(problem))


def _clean(problem: Problem) -> LabelledTrace:
    trace = Trace(problem.query, problem.reference.solution)
    return with_first_error(trace, None, outcome=True, about=about_problem(problem))
