"""Training data for a PRM: gold derivations, most of them with one planted error."""

from collections.abc import Sequence
from random import Random

from rlprm.errors import UserError
from rlprm.tasks.finance.case import Case, is_generated
from rlprm.tasks.finance.mistakes import plant_mistake
from rlprm.types import LabelledTrace, Problem, Trace

CLEAN_SHARE = 0.2


def corrupted_traces(problems: Sequence[Problem], count: int, seed: int) -> list[LabelledTrace]:
    usable = [problem for problem in problems if is_generated(problem)]
    if not usable:
        raise UserError("No problem has gold steps to corrupt.")
    rng = Random(seed)
    rng.shuffle(usable)
    traces = []
    for index in range(count):
        problem = usable[index % len(usable)]
        if rng.random() < CLEAN_SHARE:
            steps = (*problem.reference.steps, f"Answer: {problem.reference.answer}")
            traces.append(LabelledTrace(Trace(problem.query, steps), (True,) * len(steps), (None,) * len(steps)))
            continue
        mistake, error = plant_mistake(Case.of(problem), rng)
        steps, at = tuple(map(str, mistake.lines)), mistake.position
        after = (None,) * (len(steps) - at - 1)
        labels, errors = (*(True,) * at, False, *after), (*(None,) * at, error, *after)
        traces.append(LabelledTrace(Trace(problem.query, steps), labels, errors))
    return traces
