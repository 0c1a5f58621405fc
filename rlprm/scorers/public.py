"""Each published PRM's input, and the positions at which its scores are read."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedTokenizerBase
from transformers.utils import cached_file

from rlprm.errors import UserError
from rlprm.models.heads import backbone_of
from rlprm.models.loading import Placement, by_size, explaining_load_errors, load_tokenizer
from rlprm.rollout.markup import defuse, defuser
from rlprm.scorers.classifier import MarkedTokens
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.settings import Settings
from rlprm.types import Passage, Query, Trace, Verdict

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


_KEPT_FOR_THE_TRACE = 1024


class PublicSettings(Settings):
    layout: Literal["qwen_math", "math_shepherd", "rlhflow", "skywork", "med_prm", "fin_prm"]
    model: str = Field(min_length=1)
    system: str | None = None
    """For qwen_math and med_prm. The default is our wording; give the model card's to match its figures."""
    max_tokens: int = Field(default=4096, ge=32)
    documents: int = Field(default=8, ge=0)
    """For med_prm: how many passages are retrieved for a trace."""
    trust_remote_code: bool = False
    """Run Python from the model's repository. No layout here needs it."""


class PublicPRM:
    def __init__(
        self, settings: PublicSettings, knowledge: Sequence[Passage] = (), placement: Placement | None = None
    ) -> None:
        self.settings, self._placement = settings, placement or Placement()
        self.prefix_only = not (knowledge and settings.layout == "med_prm")  # its query is the whole trace
        self._knowledge = Retriever(knowledge, EvidenceSettings()).knowledge
        self.layout = LAYOUTS[settings.layout](
            load_tokenizer(settings.model, settings.trust_remote_code), settings.system
        )

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        documents = list(map(self._documents, traces))
        rows = [self.row(trace, found) for trace, found in zip(traces, documents, strict=True)]
        scores: dict[MarkedTokens, list[float]] = {}
        for batch in by_size((row for row in rows if row.markers), lambda row: row.tokens, self._placement.budget()):
            scores.update(zip(batch, self._read(batch), strict=True))
        verdicts = []
        for trace, found, row in zip(traces, documents, rows, strict=True):
            size = len(trace.steps)
            own = [*scores.get(row, ()), *[None] * (size + 1)]
            verdicts.append(Verdict(tuple(own[:size]), (found,) * size if found else (), own[size], tokens=row.tokens))
        return verdicts

    def row(self, trace: Trace, documents: Sequence[Passage] = ()) -> MarkedTokens:
        """Cut at the limit, so that the steps past it get no score."""
        query, clean = trace.query, self.layout.as_text
        question = clean("\n\n".join(filter(None, [query.context, query.question])))
        safe = Query(question, options={clean(letter): clean(text) for letter, text in query.options.items()})
        cited = [clean(passage.text) for passage in documents]
        ids, markers = self.layout.build(Trace(safe, tuple(map(clean, trace.steps))), cited)
        if len(markers) != len(trace.steps) + (self.settings.layout == "fin_prm"):
            raise UserError(
                f"{self.settings.model}: {len(trace.steps)} steps gave {len(markers)} markers. Check that this model "
                f"has the layout '{self.settings.layout}'."
            )
        kept = tuple(marker for marker in markers if marker < self.settings.max_tokens)
        return MarkedTokens(tuple(ids[: kept[-1] + 1] if kept else ()), kept)

    def _documents(self, trace: Trace) -> tuple[Passage, ...]:
        """In rank order, until the next would leave too little room for the trace."""
        if self.prefix_only:
            return ()
        text = " ".join([trace.query.asked, *trace.steps])
        needed = len(self.layout.encode(f"{trace.query.context} {text}")) + 2 * len(trace.steps) + 128
        room, found = self.settings.max_tokens - max(_KEPT_FOR_THE_TRACE, needed), []
        for passage in self._knowledge.search(text, self.settings.documents, trace.query.document):
            if (room := room - len(self.layout.encode(f"Document 10: {passage.text}\n\n"))) < 0:
                break
            found.append(passage)
        return tuple(found)

    @torch.inference_mode()
    def _read(self, rows: Sequence[MarkedTokens]) -> list[list[float]]:
        backbone, head = self._network
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True).to(backbone.device)
        hidden = backbone(input_ids=ids, use_cache=False)[0]  # padding is on the right, where no real token sees it
        return [head(own[list(row.markers)]).tolist() for own, row in zip(hidden, rows, strict=True)]

    @cached_property
    def _network(self) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The backbone, and a map from its hidden states to probabilities."""
        settings, words = self.settings, self.layout.words
        loader = AutoModelForCausalLM if words else AutoModel
        model = self._placement.load(loader, settings.model, trust_remote_code=settings.trust_remote_code)
        if words:
            bad_and_good = [self.layout.encode(word)[-1] for word in reversed(words)]
            return backbone_of(model), lambda h: _probability(model.get_output_embeddings()(h)[:, bad_and_good])
        head = head_in_checkpoint(settings.model).to(model.device)
        return backbone_of(model), lambda hidden: _probability(head(hidden.float()))


def _probability(logits: Tensor) -> Tensor:
    return logits.float().softmax(-1)[:, 1] if logits.size(1) == 2 else logits.float().sigmoid()[:, 0]


def head_in_checkpoint(name: str) -> nn.Module:
    """The linear layers that the checkpoint holds beside its backbone, in order, with a ReLU between each two."""
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    weights: dict[str, Tensor] = {}
    with explaining_load_errors(name):
        for file in _weight_files(find):
            if file.endswith(".safetensors"):
                with safe_open(file, "pt") as stored:
                    weights |= {key: stored.get_tensor(key) for key in stored.keys() if _is_head(key)}  # noqa: SIM118
            else:
                stored = torch.load(file, "cpu", weights_only=True, mmap=True)
                weights |= {key: value for key, value in stored.items() if _is_head(key)}
    layers: list[nn.Module] = []
    for key in sorted(key.removesuffix("weight") for key in weights if key.endswith("weight")):
        outputs, inputs = weights[f"{key}weight"].shape
        layer = nn.Linear(inputs, outputs, bias=f"{key}bias" in weights)
        layer.load_state_dict({part: weights[key + part] for part in layer.state_dict()})
        layers += [layer, nn.ReLU()]
    if not layers or layers[-2].out_features not in (1, 2):
        raise UserError(f"{name} holds no reward head beside its backbone. Check its `layout`.")
    return nn.Sequential(*layers[:-1])


def _weight_files(find: Callable[[str], str | None]) -> list[str]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if file := find(whole):
            return [file]
        if index := find(f"{whole}.index.json"):
            shards = json.loads(Path(index).read_text())["weight_map"]
            return [str(find(shard)) for shard in {shard for key, shard in shards.items() if _is_head(key)}]
    return []


def _is_head(key: str) -> bool:
    return not re.search(r"(^|\.)(layers|embed_tokens|norm|lm_head)\.", key)
