"""Solutions for a warm start on data that has none: the policy's or a teacher's samples that reach the gold answer."""

import json
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from more_itertools import sliced, unique_everseen
from tqdm.auto import tqdm

from rlprm.config.recipe import Recipe, grader
from rlprm.config.tools import build_tools
from rlprm.errors import RunError, UserError
from rlprm.models.loading import Placement, load_tokenizer
from rlprm.pipeline.loading import frozen_policy, make_prompter, plugin_sources, sampling_inputs
from rlprm.rollout.grading import Grader
from rlprm.rollout.prompts import SYSTEM_PROMPT, Prompter, describe
from rlprm.runs.storage import cached, fingerprint
from rlprm.runs.workers import in_own_process
from rlprm.scorers.judge import JudgeModelSettings, load_judge_model
from rlprm.tasks.answers.extraction import after_thinking
from rlprm.tasks.layout import split_steps
from rlprm.tools.gold import calls_among_words
from rlprm.trainers.supervised.warm_start import Example, SampledSolutions, as_example
from rlprm.types import Group, Problem, Rollout, Step

logger = logging.getLogger(__name__)

_FILE = "examples.json"
_PROBLEMS_AT_ONCE = 12


def sampled_examples(recipe: Recipe, problems: Sequence[Problem]) -> list[Example]:
    """One for each problem that is solved, until there are enough. They are cached."""
    assert recipe.warm_start and recipe.warm_start.sampled
    settings = recipe.warm_start.sampled
    wanted, order = recipe.warm_start.examples, list(unique_everseen(problems, key=id))
    random.Random(recipe.seed).shuffle(order)
    order = order[: recipe.warm_start.tried]
    models = [fingerprint(name) for name in (recipe.model, settings.teacher or recipe.model)]
    inputs = [settings.model_dump(mode="json"), wanted, recipe.seed, models, *sampling_inputs(recipe), repr(order)]
    inputs += plugin_sources(recipe)
    folder = cached("solutions", inputs, lambda scratch: in_own_process(partial(_write, recipe, order, scratch)))
    return list(map(tuple, json.loads((folder / _FILE).read_text())))


def _write(recipe: Recipe, problems: Sequence[Problem], folder: Path) -> None:
    assert recipe.warm_start and recipe.warm_start.sampled
    settings = recipe.warm_start.sampled
    wanted, outcome = recipe.warm_start.examples, grader(recipe)
    pupil = make_prompter(recipe, build_tools(recipe.tools))
    groups = _asked(recipe, settings, problems) if settings.endpoint else _sampled(recipe, settings, problems)
    shares_tokens = not settings.teacher or (
        not settings.endpoint and load_tokenizer(settings.teacher).get_vocab() == pupil.tokenizer.get_vocab()
    )
    if recipe.environment and not shares_tokens:
        raise UserError(
            "warm_start.sampled: in an environment, a teacher must be local and have the policy's tokenizer."
        )
    found = (_example(recipe, pupil, group, rollout, shares_tokens) for group, rollout in _right(groups, outcome))
    examples = list(tqdm(islice(filter(None, found), wanted), "Finding solutions", wanted, leave=False))
    if not examples:
        raise UserError(
            f"warm_start.sampled: no sample of {len(problems)} problems reached its gold answer. Name a stronger "
            "`teacher`, or raise `samples` or trainer.max_completion_length."
        )
    if len(examples) < wanted:
        logger.warning(
            "Only %d of %d problems were solved, so the warm start has no more.", len(examples), len(problems)
        )
    (folder / _FILE).write_text(json.dumps(examples))


def _sampled(recipe: Recipe, settings: SampledSolutions, problems: Sequence[Problem]) -> Iterator[list[Group]]:
    """A teacher is given the policy's own prompt, tools and environment."""
    if settings.teacher:  # the policy's revision is none of the teacher's
        trainer = {key: value for key, value in recipe.trainer.items() if key != "model_init_kwargs"}
        recipe = recipe.model_copy(update={"model": settings.teacher, "trainer": trainer})
    policy = frozen_policy(recipe, recipe.model, build_tools(recipe.tools)).at(settings.temperature)
    for places in sliced(range(len(problems)), _PROBLEMS_AT_ONCE):
        yield policy.sample([problems[n] for n in places], settings.samples, [(recipe.seed, n) for n in places])


def _asked(recipe: Recipe, settings: SampledSolutions, problems: Sequence[Problem]) -> Iterator[list[Group]]:
    """A chat endpoint has no tools, and writes its calculations out."""
    options = settings.model_dump(include={"temperature", "max_tokens"})
    served = JudgeModelSettings(
        model=str(settings.teacher), endpoint=settings.endpoint, votes=settings.samples, **options
    )
    model, instructions = load_judge_model(served, Placement()), recipe.system_prompt or SYSTEM_PROMPT
    for batch in sliced(problems, _PROBLEMS_AT_ONCE):
        prompts = [_as_one_message(problem, instructions) for problem in batch]
        replies = model.generate([(prompt, vote) for prompt in prompts for vote in range(settings.samples)])
        if not all(map(any, sliced(replies, settings.samples))):  # they would be cached as unsolved
            raise RunError(
                "The teacher's endpoint left a problem unanswered. Check it, and `max_tokens`; then run again."
            )
        texts = [
            [after_thinking(r.text) for r in own if r and not r.is_cut] for own in sliced(replies, settings.samples)
        ]
        yield [Group(each, "", (), tuple(map(_written, own))) for each, own in zip(batch, texts, strict=True)]


def _as_one_message(problem: Problem, instructions: str) -> str:
    if isinstance(own := problem.columns.get("prompt"), list):
        return "\n\n".join([instructions, *(f"{each['role']}: {each['content']}" for each in own)])
    return f"{instructions}\n\n{describe(problem.query)}"


def _written(text: str) -> Rollout:
    return Rollout(tuple(Step((), step) for step in split_steps(text)), text)


def _right(batches: Iterator[list[Group]], outcome: Grader) -> Iterator[tuple[Group, Rollout]]:
    """Each problem's first right sample, and not its shortest, which is the likeliest to be a guess."""
    for groups in batches:
        outcome.prepare(groups)
        for group in groups:
            graded = ((each, outcome.grade_if_known(group.seen_by(each).problem, each)) for each in group.rollouts)
            yield from islice(((group.seen_by(each), each) for each, grade in graded if grade and grade.correct), 1)


def _example(recipe: Recipe, pupil: Prompter, group: Group, rollout: Rollout, shares_tokens: bool) -> Example | None:
    """With another tokenizer, the steps are written again as the policy would, and its tools answer their calls."""
    if shares_tokens:
        return pupil.encode_problem(group.problem), rollout.ids, rollout.policy_mask
    *steps, last = rollout.step_texts
    steps += [] if last.lower().lstrip("*# ").startswith("answer") else [last]
    reference = replace(group.problem.reference, steps=tuple(steps), calls=tuple(calls_among_words(steps)))
    return as_example(pupil, recipe.steps, replace(group.problem, reference=reference))
