"""How much each stage of a run samples or reads, so that a day-long one is seen beforehand."""

from collections.abc import Iterator, Sequence
from math import ceil
from statistics import fmean

from trl import GRPOConfig

from rlprm.config.data import Datasets
from rlprm.config.recipe import Recipe
from rlprm.labelling.labeller import LabelSettings
from rlprm.trainers.rl.inputs import micro_batches_per_generation
from rlprm.types import Problem

_USUAL_STEPS = 8


def stage_lines(recipe: Recipe, args: GRPOConfig, data: Datasets, groups: int) -> Iterator[str]:
    """`groups` is the problems of a generation batch."""

    def sampling(stage: str, rollouts: float) -> str:
        return f"  {stage}: {ceil(rollouts):,} rollouts, of up to {ceil(rollouts) * limit:,} tokens in all"

    limit = args.max_completion_length
    yield "Stages, some of which may be cached:"
    if warm := recipe.warm_start:
        if warm.sampled:
            yield sampling("Solutions for the warm start", warm.sampled.samples * min(warm.tried, len(data.train)))
        yield f"  Warm start: up to {warm.examples:,} solutions, for {warm.epochs} epoch(s)"
    for name, prm in recipe.prms.items():
        if not prm.is_ready_made and isinstance(labels := prm.labels, LabelSettings):
            problems = prm.problems_to_label(recipe.data, data.train)[: labels.problems]
            traces, steps = len(problems) * labels.samples, _steps(problems)
            if rollouts := traces * labels.rollouts_a_trace(steps):
                yield sampling(f"Labels for '{name}', at about {steps:.0f} steps a solution", rollouts)
            yield f"  Training '{name}': {traces:,} solutions, for {prm.training.epochs} epoch(s)"
        elif not prm.is_ready_made:
            source = "its file of labels" if labels else f"{prm.training.traces:,} solutions"
            yield f"  Training '{name}': {source}, for {prm.training.epochs} epoch(s)"
    if recipe.budget and not recipe.budget.updates:
        unit, amount = recipe.budget.limit
        yield f"  RL: until {amount:,.0f} {unit} are spent"
    else:
        updates = recipe.budget.limit[1] if recipe.budget else args.max_steps
        by_updates = updates * args.gradient_accumulation_steps / micro_batches_per_generation(args)
        generations = by_updates if updates > 0 else args.num_train_epochs * ceil(len(data.train) / groups)
        yield sampling("RL", ceil(generations) * groups * args.num_generations * (1 + recipe.resample_flat))
    if data.validation:
        yield sampling("Each validation", len(data.validation))
    if data.eval:
        yield sampling("Evaluation", (1 + recipe.data.eval_before) * sum(map(len, data.eval.values())))


def _steps(problems: Sequence[Problem]) -> float:
    """A policy seldom writes fewer steps than a gold solution has, and often more."""
    return max(fmean(len(problem.reference.steps) + 1 for problem in problems), _USUAL_STEPS)
