"""Each published PRM's input, and the positions at which its scores are read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from transformers import PreTrainedTokenizerBase

from rlprm.rollout.markup import defuse, defuser
from rlprm.types import Trace

_KI, _STEP_TAG, _END_TAG = "\u043a\u0438", "<extra_0>", "<extra_1>"
_MARKERS = re.compile(f"{_KI}|{_STEP_TAG}|{_END_TAG}")

Built = tuple[list[int], list[int]]
"""Token ids, and positions among them."""


class Layout(ABC):
    words: ClassVar[tuple[str, str] | None] = None
    """For a language model, the words for a good and a bad step. Otherwise the checkpoint has a head."""
    default_system: ClassVar[str | None] = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str | None) -> None:
        self._tokenizer, self._system, self._defuse = tokenizer, system or self.default_system, defuser(tokenizer)

    @abstractmethod
    def build(self, trace: Trace, documents: Sequence[str]) -> Built: ...

    def as_text(self, text: str) -> str:
        return defuse(_MARKERS, self._defuse(text))

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids

    def _chat(self, *turns: tuple[str, str], prompt: bool) -> list[int]:
        spoken = [("system", self._system), *turns] if self._system else turns
        messages = [{"role": role, "content": text} for role, text in spoken]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)

    def _at(self, ids: list[int], *markers: str) -> Built:
        wanted = [self.encode(marker)[-1] for marker in markers]
        return ids, [place for place, token in enumerate(ids) if token in wanted]


class QwenMath(Layout):
    default_system = "Reason step by step, and give the final answer in \\boxed{}."

    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        answer = "".join(step + _STEP_TAG for step in trace.steps)
        return self._at(self._chat(("user", trace.query.asked), ("assistant", answer), prompt=False), _STEP_TAG)


class MathShepherd(Layout):
    words = "+", "-"

    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        steps = (re.sub(r"^(Step \d+: *)?", f"Step {n}: ", step) for n, step in enumerate(trace.steps, start=1))
        text = f"{trace.query.asked} " + "\n".join(f"{step} {_KI}" for step in steps)
        return self._at(self.encode(text, special=True), f" {_KI}")


class RlhFlow(Layout):
    words = "+", "-"

    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        """Each conversation so far is the start of the next, and is read where the assistant's + is to come."""
        turns: list[tuple[str, str]] = []
        ids: list[int] = []
        positions = []
        for step in trace.steps:
            turns.append(("user", step if turns else f"{trace.query.asked} {step}"))
            earlier, ids = ids, self._chat(*turns, prompt=True)
            positions += [len(ids) - 1] if ids[: len(earlier)] == earlier else []
            turns.append(("assistant", "+"))
        return ids, positions


class Skywork(Layout):
    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        ids, positions = self.encode(f"{self._tokenizer.bos_token or ''}{trace.query.asked}\n"), []
        for step in trace.steps:
            ids += [*self.encode(step), self.encode("\n")[-1]]
            positions.append(len(ids) - 1)
        return ids, positions


class MedPrm(Layout):
    words = " +", " -"
    default_system = "Judge each step of the explanation by the documents: + if it is sound, and - if it is not."

    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        cited = "".join(f"Document {number}: {text}\n\n" for number, text in enumerate(documents, start=1))
        options = "".join(f" ({letter}) {text}" for letter, text in trace.query.options.items())
        steps = " ".join(f"{' '.join(step.splitlines())} {_KI}" for step in trace.steps)
        text = f"{cited}Question: {trace.query.question}{options}\n\nExplanation: {steps}"
        return self._at(self._chat(("user", text), prompt=True), f" {_KI}")


class FinPrm(Layout):
    def build(self, trace: Trace, documents: Sequence[str]) -> Built:
        """The last position scores the trajectory. The last step serves as the final answer too."""
        steps = "".join(step + _STEP_TAG for step in trace.steps)
        ending = f"\n\n##Final Answer\n{''.join(trace.steps[-1:])}{_END_TAG}"
        text = f"##Question\n{trace.query.asked}\n\n##Thinking Trajectory\n{steps}{ending}"
        return self._at(self.encode(text), _STEP_TAG, _END_TAG)


LAYOUTS: dict[str, type[Layout]] = {
    "qwen_math": QwenMath,
    "math_shepherd": MathShepherd,
    "rlhflow": RlhFlow,
    "skywork": Skywork,
    "med_prm": MedPrm,
    "fin_prm": FinPrm,
}
