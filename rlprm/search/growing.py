"""Having the policy grow branches: by a step, or to their end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from time import perf_counter

from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains, Start
from rlprm.rollout.sampling import Continuation, Request, Sampling
from rlprm.rollout.steps import THINK_OPEN, token_texts
from rlprm.search.branches import Branch, ScoredStep
from rlprm.search.inquiry import Draw
from rlprm.tasks.answers.checker import final_answer
from rlprm.tasks.layout import has_words, introduces

Grown = tuple[Branch, int]
"""With the number of tokens that were sampled for it."""


@dataclass(frozen=True)
class Grower:
    backend: Backend
    chains: Chains

    def whole(self, draws: Sequence[Draw]) -> list[Grown]:
        most = self.chains.sampling.max_tokens
        starts = [Start(draw.group, draw.seed, withheld=most - int(min(draw.limit, most))) for draw in draws]
        grown = []
        for draw, rollout in zip(draws, self.chains.complete(self.backend, starts), strict=True):
            branch = Branch(tuple(map(ScoredStep, rollout.step_texts)), "cut", rollout.response)
            grown.append((branch if rollout.truncated else _finished(branch, draw), rollout.sampled_tokens))
        return grown

    def step(self, draws: Sequence[Draw]) -> list[Grown]:
        sampling, steps = self.chains.sampling, self.chains.steps
        most = min(steps.max_tokens, sampling.max_tokens)
        requests = [
            Request(
                (*draw.group.prompt_ids, *draw.parent.ids),
                draw.seed,
                spent=most - int(min(most, draw.limit, sampling.max_tokens - len(draw.parent.ids))),
            )
            for draw in draws
        ]
        stop_texts = () if steps.looks_ahead else (steps.separator,)
        stepwise = replace(sampling, max_tokens=most, stop=self._ends_step, stop_texts=stop_texts)
        added = self.backend.extend(requests, stepwise)
        return [(self._child(draw, new), len(new.ids)) for draw, new in zip(draws, added, strict=True)]

    def _ends_step(self, ids: Sequence[int]) -> bool:
        return self._end_of_step(ids) is not None

    def _end_of_step(self, ids: Sequence[int]) -> int | None:
        """In characters. As in training, a step that is too short runs on into the next."""
        steps = self.chains.steps
        return steps.end_of_first(self._decode(ids), beyond=len(self._decode(ids[: steps.min_tokens - 1])))

    def _child(self, draw: Draw, added: Continuation) -> Branch:
        parent, new = draw.parent, added.ids[:-1] if added.finish == "end" else added.ids
        if added.finish == "stop" and self.chains.steps.looks_ahead:
            new = self._before_next_step(new)
        ids = (*parent.ids, *new)
        opening = THINK_OPEN * self.chains.prompter.opens_thought(draw.group.prompt_ids)
        branch = Branch(parent.steps, "open", opening + self._decode(ids), ids=ids)
        if added.finish == "length" and len(new) < self.chains.steps.max_tokens:
            return replace(branch, state="cut")
        branch = replace(branch, steps=self._steps_with(parent, new))
        if added.finish == "end":
            return _finished(branch, draw)
        return replace(branch, state="cut") if len(ids) >= self.chains.sampling.max_tokens else branch

    def _steps_with(self, parent: Branch, new: list[int]) -> tuple[ScoredStep, ...]:
        """A sentence is known to introduce a formula only once that has come. The two are then scored as one step."""
        text = self._decode(new)
        if parent.steps and text.strip() and (not has_words(text) or introduces(parent.texts[-1], text)):
            before = self._decode(parent.ids)
            joined = parent.texts[-1] + before[len(before.rstrip()) :] + text.rstrip()
            return (*parent.steps[:-1], ScoredStep(joined))
        return (*parent.steps, ScoredStep(text.strip())) if has_words(text) else parent.steps

    def _before_next_step(self, ids: list[int]) -> list[int]:
        """Such a step is known to have ended only once the next has begun."""
        pieces = token_texts(ids, self.chains.prompter.tokenizer)
        end = self._end_of_step(ids) or sum(map(len, pieces))
        return ids[: 1 + sum(length < end for length in accumulate(map(len, pieces)))]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.chains.prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Until:
    """A backend that cuts its continuations off at a deadline."""

    backend: Backend
    deadline: float

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        def stop(ids: Sequence[int]) -> bool:
            return perf_counter() >= self.deadline or sampling.finish_after(ids) == "stop"

        return [
            replace(added, finish=sampling.finish_after(added.ids)) if added.ids else added
            for added in self.backend.extend(requests, replace(sampling, stop=stop))
        ]


def _finished(branch: Branch, draw: Draw) -> Branch:
    return replace(branch, state="finished", answer=final_answer(branch.response, draw.group.problem.query.options))
