"""Adapters for published PRMs. They are tested on tiny random models, and have not run on the real weights."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from more_itertools import padded
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from rlprm.errors import UserError
from rlprm.files.text import defuse
from rlprm.models.heads import backbone_of
from rlprm.models.loading import Placement, explaining_load_errors, load_tokenizer
from rlprm.rollout.prompts import control_tokens
from rlprm.scorers.classifier import MarkedTokens, read_markers
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.settings import Settings
from rlprm.types import Passage, Query, Trace, Verdict

_KI, _STEP_TAG, _END_TAG = "\u043a\u0438", "<extra_0>", "<extra_1>"
_MARKERS = re.compile(f"{_KI}|{_STEP_TAG}|{_END_TAG}")
_BAD_AND_GOOD = {"math_shepherd": ("-", "+"), "rlhflow": ("-", "+"), "med_prm": (" -", " +")}
"""The words with which language models judge a step. The other layouts' checkpoints have a head."""
_SYSTEM_PROMPTS = {
    "qwen_math": "its model card",
    "med_prm": "python/4_scoring_PRM.py of github.com/eth-medical-ai-lab/Med-PRM",
}
"""Where the authors publish the system prompt that each was trained with."""
_BACKBONE_KEYS = re.compile(r"(^|\.)(layers|embed_tokens|norm|lm_head)\.")
_KEPT_FOR_THE_TRACE = 1024


class PublicSettings(Settings):
    layout: Literal["qwen_math", "math_shepherd", "rlhflow", "skywork", "med_prm", "fin_prm"]
    model: str = Field(min_length=1)
    system: str | None = None
    """For qwen_math and med_prm. They need the one that their authors trained them with."""
    max_tokens: int = Field(default=4096, ge=32)
    documents: int = Field(default=8, ge=0)
    """For med_prm: how many passages are retrieved for a trace."""
    trust_remote_code: bool = False
    """Run Python from the model's repository. No layout here needs it."""

    def check(self) -> None:
        if self.system is None and (source := _SYSTEM_PROMPTS.get(self.layout)):
            raise UserError(f"{self.model} needs its authors' system prompt. Copy prm.public.system from {source}.")


class PublicPRM:
    def __init__(
        self, settings: PublicSettings, knowledge: Sequence[Passage] = (), placement: Placement | None = None
    ) -> None:
        settings.check()
        self.settings, self._placement = settings, placement or Placement()
        self._prefix_only = not (knowledge and settings.layout == "med_prm")  # its query is the whole trace
        self._knowledge = Retriever(knowledge, EvidenceSettings()).knowledge
        self._layouts = _InputLayouts(settings)

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        documents = list(map(self._documents, traces))
        rows = list(map(self.row, traces, documents))
        scores, verdicts = self._placement.run_in_batches(self._read, rows), []
        for trace, found, row in zip(traces, documents, rows, strict=True):
            read = list(scores.get(row, ()))
            *own, trajectory = padded(read[: self._unmarked(trace)] + read, n=len(trace.steps) + 1)
            verdicts.append(Verdict(tuple(own), (found,) * len(own) if found else (), trajectory, tokens=row.tokens))
        return verdicts

    def row(self, trace: Trace, documents: Sequence[Passage] = ()) -> MarkedTokens:
        """Cut at the limit, so that the steps past it get no score."""
        query, clean = trace.query, self._layouts.as_text
        question = clean("\n\n".join(filter(None, [query.context, query.question])))
        safe = Query(question, options={clean(letter): clean(text) for letter, text in query.options.items()})
        build = getattr(self._layouts, self.settings.layout)
        ids, markers = build(safe, list(map(clean, trace.steps)), [clean(passage.text) for passage in documents])
        if len(markers) != len(trace.steps) - self._unmarked(trace) + (self.settings.layout == "fin_prm"):
            raise UserError(
                f"{self.settings.model}: {len(trace.steps)} steps gave {len(markers)} markers. Check that this model "
                f"has the layout '{self.settings.layout}'."
            )
        kept = tuple(marker for marker in markers if marker < self.settings.max_tokens)
        return MarkedTokens(tuple(ids[: kept[-1] + 1] if kept else ()), kept)

    def _unmarked(self, trace: Trace) -> int:
        return _preamble(trace.steps) if self.settings.layout == "med_prm" else 0

    def _documents(self, trace: Trace) -> tuple[Passage, ...]:
        """In rank order, until the next would leave too little room for the trace."""
        if self._prefix_only:
            return ()
        text = " ".join([trace.query.asked, *trace.steps])
        needed = len(self._layouts.encode(f"{trace.query.context} {text}")) + 2 * len(trace.steps) + 128
        room, found = self.settings.max_tokens - max(_KEPT_FOR_THE_TRACE, needed), []
        for passage in self._knowledge.search(text, self.settings.documents, trace.query.document):
            if (room := room - len(self._layouts.encode(f"Document 10: {passage.text}\n\n"))) < 0:
                break
            found.append(passage)
        return tuple(found)

    @torch.inference_mode()
    def _read(self, rows: Sequence[MarkedTokens]) -> list[list[float]]:
        backbone, head = self._network
        hidden = read_markers(lambda **inputs: backbone(**inputs)[0], rows, backbone.device, packed=False)
        logits = (head(own).float() for own in hidden)
        return [(own.softmax(-1)[:, 1] if own.size(1) == 2 else own.sigmoid()[:, 0]).tolist() for own in logits]

    @cached_property
    def _network(self) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The backbone, and a map from its hidden states to one logit, or to two for a bad and a good step."""
        settings, words = self.settings, _BAD_AND_GOOD.get(self.settings.layout)
        loader = AutoModelForCausalLM if words else AutoModel
        model = self._placement.load(loader, settings.model, trust_remote_code=settings.trust_remote_code)
        if words:
            tokens = [self._layouts.encode(word)[-1] for word in words]
            return backbone_of(model), lambda hidden: model.get_output_embeddings()(hidden)[:, tokens]
        head = _head_in_checkpoint(settings.model).to(model.device)
        return backbone_of(model), lambda hidden: head(hidden.float())


_Input = tuple[list[int], list[int]]


class _InputLayouts:
    """A method for each `layout`. It returns that PRM's token ids, and the positions at which scores are read."""

    def __init__(self, settings: PublicSettings) -> None:
        self._tokenizer = load_tokenizer(settings.model, settings.trust_remote_code)
        self._system = settings.system
        self._controls = control_tokens(self._tokenizer)

    def qwen_math(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        answer = "".join(step + _STEP_TAG for step in steps)
        return self._marked(self._chat(("user", query.asked), ("assistant", answer), prompt=False), _STEP_TAG)

    def math_shepherd(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        numbered = (re.sub(r"^(Step \d+: *)?", f"Step {n}: ", step) for n, step in enumerate(steps, start=1))
        text = f"{query.asked} " + "\n".join(f"{step} {_KI}" for step in numbered)
        return self._marked(self.encode(text, special=True), f" {_KI}")

    def rlhflow(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        """Each conversation so far is the start of the next, and is read where the assistant's + is to come."""
        turns: list[tuple[str, str]] = []
        ids: list[int] = []
        positions = []
        for step in steps:
            turns.append(("user", step if turns else f"{query.asked} {step}"))
            earlier, ids = ids, self._chat(*turns, prompt=True)
            positions += [len(ids) - 1] if ids[: len(earlier)] == earlier else []
            turns.append(("assistant", "+"))
        return ids, positions

    def skywork(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        ids, positions = self.encode(f"{self._tokenizer.bos_token or ''}{query.asked}\n"), []
        for step in steps:
            ids += [*self.encode(step), self.encode("\n")[-1]]
            positions.append(len(ids) - 1)
        return ids, positions

    def med_prm(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        cited = "".join(f"Document {number}: {text}\n\n" for number, text in enumerate(documents, start=1))
        options = "".join(f" ({letter}) {text}" for letter, text in query.options.items())
        lines, first = [" ".join(step.splitlines()) for step in steps], _preamble(steps)
        explanation = " ".join([*lines[:first], *(f"{line} {_KI}" for line in lines[first:])])
        text = f"{cited}Question: {query.question}{options}\n\nExplanation: {explanation}"
        # Its authors tokenise the rendered chat with special tokens, which starts it with a second BOS.
        return self._marked([*self.encode("", special=True), *self._chat(("user", text), prompt=True)], f" {_KI}")

    def fin_prm(self, query: Query, steps: list[str], documents: list[str]) -> _Input:
        """The last position scores the trajectory. The last step serves as the final answer too."""
        thinking = "".join(step + _STEP_TAG for step in steps)
        ending = f"\n\n##Final Answer\n{''.join(steps[-1:])}{_END_TAG}"
        text = f"##Question\n{query.asked}\n\n##Thinking Trajectory\n{thinking}{ending}"
        return self._marked(self.encode(text), _STEP_TAG, _END_TAG)

    def as_text(self, text: str) -> str:
        return defuse(_MARKERS, defuse(self._controls, text))

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids

    def _chat(self, *turns: tuple[str, str], prompt: bool) -> list[int]:
        spoken = [("system", self._system), *turns] if self._system else turns
        messages = [{"role": role, "content": text} for role, text in spoken]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)

    def _marked(self, ids: list[int], *markers: str) -> _Input:
        wanted = [self.encode(marker)[-1] for marker in markers]
        return ids, [place for place, token in enumerate(ids) if token in wanted]


def _preamble(steps: Sequence[str]) -> int:
    """1 if a step stands before "Step 1:". Med-PRM reads it as part of step 1, so it takes that step's score."""
    return int(len(steps) > 1 and bool(re.match(r"\W*Step 1:", steps[1])))


def _head_in_checkpoint(name: str) -> nn.Module:
    """The linear layers beside the backbone, with a ReLU between each two. The repository's code need not run."""
    with explaining_load_errors(name):
        shards = map(load_state_dict, _files_with_head(name))
        weights = {key: value for shard in shards for key, value in shard.items() if not _BACKBONE_KEYS.search(key)}
    layers: list[nn.Module] = []
    for key in sorted(key.removesuffix("weight") for key in weights if key.endswith("weight")):
        outputs, inputs = weights[f"{key}weight"].shape
        layer = nn.Linear(inputs, outputs, bias=f"{key}bias" in weights)
        layer.load_state_dict({part: weights[key + part] for part in layer.state_dict()})
        layers += [layer, nn.ReLU()]
    if not layers or layers[-2].out_features not in (1, 2):
        raise UserError(f"{name} holds no reward head beside its backbone. Check its `layout`.")
    return nn.Sequential(*layers[:-1])


def _files_with_head(name: str) -> set[str]:
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if file := find(whole):
            return {file}
        if index := find(f"{whole}.index.json"):
            shards = json.loads(Path(index).read_text())["weight_map"]
            return {str(find(shard)) for key, shard in shards.items() if not _BACKBONE_KEYS.search(key)}
    return set()
