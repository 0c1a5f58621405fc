"""From labelled traces to a classifier PRM's training examples."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil, isnan, nan
from random import Random
from statistics import fmean
from typing import Any, Self

from more_itertools import map_reduce, partition

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import term_of, tokenize
from rlprm.scorers.classifier import Classifier, Evidence
from rlprm.scorers.evidence import MADE_FOR_THE_STEP
from rlprm.types import LabelledTrace, Passage, Trace

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 200
_FEWEST_OF_A_CLASS = 8
_SMALLEST_SHARE, _ENOUGH_OF_A_CLASS = 0.02, 200
_WORD = re.compile(r"[^\W\d_]+")


@dataclass
class TraceTargets:
    """Each list has an entry for each step. A target is NaN where there is no label."""

    trace: Trace
    steps: list[float]
    second_head: list[float]
    """The whole trace's label, at its last step; or, for an agent, whether the step is worth a search."""
    closed_book: list[bool]
    """Whether the step is shown without the knowledge base."""
    weights: list[float]

    @classmethod
    def of(cls, labelled: LabelledTrace, with_trajectory: bool = False) -> Self:
        steps = [nan if target is None else float(target) for target in labelled.soft or labelled.labels]
        second_head = [nan] * len(steps)
        if with_trajectory and steps and (whole := trajectory_label(labelled)) is not None:
            second_head[-1] = float(whole)
        return cls(labelled.trace, steps, second_head, [False] * len(steps), [1.0] * len(steps))


@dataclass(frozen=True)
class PrmExample:
    """One of the model's inputs, with the `TraceTargets` of its steps."""

    input: Any
    steps: tuple[float, ...]
    second_head: tuple[float, ...]
    weights: tuple[float, ...]

    @property
    def known_steps(self) -> int:
        return sum(not isnan(target) for target in self.steps)


def balance_within_questions(items: Sequence[TraceTargets]) -> None:
    """Makes right and wrong steps weigh the same, so that a PRM cannot score by difficulty.

    A step that several traces share counts once. A soft label counts in part for each class.
    """
    for siblings in map_reduce(items, lambda item: item.trace.query).values():
        places = [(item, n) for item in siblings for n, target in enumerate(item.steps) if not isnan(target)]
        kept = {(item.trace.steps[: n + 1], item.steps[n]): (item, n) for item, n in places}
        right = fmean([target for _, target in kept] or [0])
        for item, n in places:
            item.steps[n] = nan
        for (_, target), (item, n) in kept.items():
            item.steps[n] = target
            item.weights[n] = (target / right + (1 - target) / (1 - right)) / 2 if 0 < right < 1 else 1.0


def step_examples(
    prm: Classifier, items: Sequence[TraceTargets], rename: float = 0.0, seed: int = 0
) -> tuple[list[PrmExample], int]:
    """An example for each input that holds a label, and the number of labelled steps that the PRM cannot read."""
    retrievers = {False: prm.retriever, True: prm.retriever.closed_book()}
    evidence: list[Evidence] = []
    for item in items:
        query, texts = item.trace.query, item.trace.steps
        evidence.append(
            [retrievers[closed].evidence(query, texts[n], texts[:n]) for n, closed in enumerate(item.closed_book)]
        )
    renamer = Renamer((passage for own in evidence for passages in own for passage in passages), rename, seed)
    examples, dropped = [], 0
    for item, found in zip(items, evidence, strict=True):
        steps, *others = map(iter, (item.steps, item.second_head, item.weights))
        for each in prm.inputs(*renamer(item.trace, found)):
            examples.append(PrmExample(each, *(tuple(islice(own, each.steps)) for own in (steps, *others))))
        dropped += sum(not isnan(target) for target in steps)
    if dropped:
        logger.warning("%d labelled steps are dropped: they or earlier ones exceed `prm.training.max_tokens`.", dropped)
    return [each for each in examples if not all(map(isnan, each.steps + each.second_head))], dropped


class Renamer:
    """Gives a trace's terms other names, so that a PRM must read its evidence and cannot learn names by heart.

    It permutes the words of the passages' headings, in the same way in a trace and in its evidence.
    """

    def __init__(self, passages: Iterable[Passage], share: float, seed: int) -> None:
        headings = {term_of(passage.text).lower() for passage in passages if passage.id not in MADE_FOR_THE_STEP}
        self._words = sorted({word for heading in headings for word in _WORD.findall(heading) if tokenize(word)})
        self._share, self._rng = share, Random(seed)

    def __call__(self, trace: Trace, evidence: Evidence) -> tuple[Trace, Evidence]:
        if self._rng.random() >= self._share:
            return trace, evidence
        names = dict(zip(self._words, self._rng.sample(self._words, len(self._words)), strict=True))

        def new_word(match: re.Match[str]) -> str:
            word = names.get(match[0].lower(), match[0])
            return word[0].upper() + word[1:] if match[0][0].isupper() else word

        def renamed(text: str) -> str:
            return _WORD.sub(new_word, text)

        options = {letter: renamed(text) for letter, text in trace.query.options.items()}
        query = replace(trace.query, question=renamed(trace.query.question), options=options)
        found = [tuple(Passage(each.id, renamed(each.text)) for each in passages) for passages in evidence]
        return Trace(query, tuple(map(renamed, trace.steps))), found


def check_classes(targets: Iterable[float | None], of: str = "steps", remedy: str = "") -> None:
    """With too few of either class, a PRM learns one score for everything. A soft label counts in part for each."""
    known = [target for target in targets if target is not None and not isnan(target)]
    right, wrong = round(sum(known)), len(known) - round(sum(known))
    needed = max(_FEWEST_OF_A_CLASS, min(ceil(_SMALLEST_SHARE * len(known)), _ENOUGH_OF_A_CLASS))
    if min(right, wrong) >= needed:
        return
    if max(right, wrong) < needed:
        remedy = remedy or "Label more traces: in a recipe, raise `prm.labels.problems` or `prm.training.traces`."
    elif wrong < right:
        remedy = remedy or "Label more or harder problems, sample at a higher temperature, or plant more errors."
    else:
        remedy = remedy or "Label more or easier problems, or warm-start the policy so that it sometimes succeeds."
    raise UserError(
        f"These labels cannot teach a PRM: of the {of}, {right} are right and {wrong} wrong, and it needs at least "
        f"{needed} of each. {remedy}"
    )


def trajectory_label(labelled: LabelledTrace) -> bool | None:
    return labelled.outcome if labelled.trajectory is None else labelled.trajectory


def labelled_by_outcome(traces: Sequence[LabelledTrace]) -> list[LabelledTrace]:
    if all(item.outcome is None for item in traces):
        raise UserError("supervision: outcome needs labels that say whether each final answer is right, as `outcome`.")
    return [replace(item, labels=(item.outcome,) * len(item.labels), soft=(), trajectory=None) for item in traces]


def hold_out(traces: Sequence[LabelledTrace]) -> tuple[Sequence[LabelledTrace], Sequence[LabelledTrace]]:
    """Training and test traces: those of a twentieth of the questions, evenly spaced, since a file may be sorted."""
    queries = list(dict.fromkeys(item.trace.query for item in traces))
    count = min(len(queries) // 20, _MOST_HELD_OUT)
    held = set(queries[:: len(queries) // count][:count]) if count else set()
    trained, held_out = partition(lambda item: item.trace.query in held, traces)
    return list(trained), list(held_out)
