"""RLAG: a policy learns a knowledge base by preferring its answer with retrieved text to its answer without.

It is preference training with no reference model and no gold answer, not a policy gradient.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any, Literal

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from more_itertools import sliced
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from rlprm.errors import UserError
from rlprm.models.linears import fast_inference
from rlprm.models.logprobs import mean_logprobs
from rlprm.rollout.backend import local_backend
from rlprm.rollout.chains import Chains
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.settings import Settings
from rlprm.trainers.supervised.fit import fit
from rlprm.types import Passage, Problem, Query, Rollout

logger = logging.getLogger(__name__)

_ANSWERED_TOGETHER = 16

Ids = tuple[int, ...]


class RlagSettings(Settings):
    """The defaults are the paper's for USMLE, but for `snippets` and `batch_size`."""

    snippets: int = Field(default=3, gt=0)
    """Passages retrieved for each question."""
    snippet_tokens: int = Field(default=768, gt=0)
    """A question's snippets are cut to this length, all together."""
    retrieval: Literal["bm25", "dense", "hybrid"] = "bm25"
    shards: int = Field(default=9, gt=0)
    """A round answers one shard of the questions, and trains on it."""
    passes: int = Field(default=5, gt=0)
    epochs: int = Field(default=2, gt=0)
    """In each round."""
    batch_size: int = Field(default=8, gt=0)
    learning_rate: float = Field(default=1e-5, gt=0)
    objective: Literal["rlag", "passages"] = "rlag"
    """`passages` is the baseline: supervised training on the same snippets, for the same updates."""
    knowledge_weight: float = Field(default=0.2, ge=0)
    answer_weight: float = Field(default=0.5, ge=0)
    agreed_weight: float = Field(default=0.5, ge=0)
    """The knowledge's weight where both answers are the same. They then have none."""
    margin: float = 0.8
    ceiling: float = Field(default=-0.2, le=0)
    """The informed answer's mean log-probability earns nothing above this."""
    floor: float = Field(default=-5.0, le=0)
    """Pushing the plain answer's below this earns nothing."""

    def rounds(self, questions: int) -> int:
        return min(self.shards, questions) * self.passes


@dataclass(frozen=True)
class Response:
    prompt: Ids
    ids: Ids
    rollout: Rollout


@dataclass(frozen=True)
class PreferencePair:
    snippets: Ids
    answers: tuple[Response, ...]
    """The one written with the snippets and the one without; none if they are the same."""


def rlag_loss(knowledge: Tensor, answers: Sequence[Tensor], settings: RlagSettings) -> Tensor:
    """Of one question, from mean log-probabilities a token: of its snippets, and of `PreferencePair.answers`."""
    if settings.objective == "passages":
        return -knowledge
    reward = settings.agreed_weight * knowledge
    if answers:
        informed, plain = answers[0].clamp(max=settings.ceiling), answers[1].clamp(min=settings.floor)
        reward = settings.knowledge_weight * knowledge + settings.answer_weight * (informed - plain)
    return -torch.nn.functional.logsigmoid(reward - settings.margin)


class Rlag:
    """Under a launcher, every rank calls every method."""

    def __init__(
        self, model: PreTrainedModel, chains: Chains, knowledge: Sequence[Passage], settings: RlagSettings, bf16: bool
    ) -> None:
        self._model, self._settings, self._bf16 = model, settings, bf16
        self._chains = chains
        self._index = Retriever(knowledge, EvidenceSettings(retrieval=settings.retrieval)).knowledge

    def rounds(self, queries: Sequence[Query], seed: int) -> list[Sequence[Query]]:
        """The questions of each. Says how many retrieve nothing, or too much."""
        lengths = [len(self._snippets(query)) for query in queries]
        if not any(lengths):
            raise UserError("No question retrieves anything from rlag.knowledge, so there is nothing to learn.")
        if empty := lengths.count(0):
            logger.warning("%d of %d questions retrieve nothing, and are left out.", empty, len(queries))
        if cut := sum(length > self._settings.snippet_tokens for length in lengths):
            logger.warning("The snippets of %d questions are cut. Raise rlag.snippet_tokens to keep them.", cut)
        shards = min(self._settings.shards, len(queries))
        passes = (Random(f"{seed}/{number}").sample(queries, len(queries)) for number in range(self._settings.passes))
        return [shuffled[shard::shards] for shuffled in passes for shard in range(shards)]

    def learn(self, queries: Sequence[Query], seed: int) -> dict[str, float]:
        """One round."""
        settings, found = self._settings, list(map(self._snippets, queries))
        queries = [query for query, ids in zip(queries, found, strict=True) if ids]
        pairs = [PreferencePair(ids[: settings.snippet_tokens], ()) for ids in found if ids]
        if settings.objective == "rlag":
            texts = [self._chains.prompter.tokenizer.decode(pair.snippets) for pair in pairs]
            shown = [replace(q, context=f"{z}\n\n{q.context}".strip()) for q, z in zip(queries, texts, strict=True)]
            for place, answers in enumerate(zip(self.answer(shown), self.answer(queries), strict=True)):
                if answers[0].ids != answers[1].ids:
                    pairs[place] = replace(pairs[place], answers=answers)
        if not pairs:
            return {"questions": 0}
        losses: list[float] = []
        set_seed(seed)
        loss = partial(self._loss, losses)
        fit("RLAG", self._model, pairs, loss, settings, lr_scheduler_type="constant", seed=seed, bf16=self._bf16)
        changed = fmean(bool(pair.answers) for pair in pairs)
        return {"questions": len(pairs), "changed_answers": changed, "loss": fmean(gather_object(losses))}

    def answer(self, queries: Sequence[Query]) -> list[Response]:
        """The option whose text is likeliest, with the options unseen; or else the greedy completion."""
        ranks = PartialState(cpu=not torch.cuda.is_available())
        self._model.to(ranks.device).eval()
        own = list(enumerate(queries))[ranks.process_index :: ranks.num_processes]
        replies: list[tuple[int, Response]] = []
        for has_options, answer in ((True, self._choose), (False, self._write)):
            places = [place for place, query in own if bool(query.options) == has_options]
            replies += zip(places, answer([queries[place] for place in places]) if places else (), strict=True)
        return [reply for _, reply in sorted(gather_object(replies), key=lambda pair: pair[0])]

    def _snippets(self, query: Query) -> Ids:
        passages = self._index.search(query.question, self._settings.snippets, query.document)
        return self._chains.prompter.encode_text("\n".join(passage.text for passage in passages))

    def _choose(self, queries: Sequence[Query]) -> list[Response]:
        replies = []
        with torch.no_grad(), fast_inference(self._model):
            for batch in sliced(list(map(self._options, queries)), _ANSWERED_TOGETHER):
                flat = [(reply.prompt, reply.ids) for own in batch for reply in own]
                scores = mean_logprobs(self._model, flat).split([len(own) for own in batch])
                replies += [own[int(score.argmax())] for own, score in zip(batch, scores, strict=True)]
        return replies

    def _options(self, query: Query) -> list[Response]:
        prompt = self._chains.empty_group(Problem.unanswered(replace(query, options={}))).prompt_ids
        encoded = {letter: self._chains.prompter.encode_text(text or " ") for letter, text in query.options.items()}
        return [Response(prompt, ids, Rollout((), f"Answer: {letter}")) for letter, ids in encoded.items()]

    def _write(self, queries: Sequence[Query]) -> list[Response]:
        with local_backend(self._model) as backend:
            groups = self._chains.greedy(backend, list(map(Problem.unanswered, queries)), _ANSWERED_TOGETHER)
        return [Response(group.prompt_ids, tuple(group.rollouts[0].ids), group.rollouts[0]) for group in groups]

    def _loss(self, losses: list[float], model: Any, batch: list[PreferencePair]) -> Tensor:
        tokenizer = self._chains.prompter.tokenizer
        start = (tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,)
        rows = [row for pair in batch for row in [(start, pair.snippets), *((a.prompt, a.ids) for a in pair.answers)]]
        means = iter(mean_logprobs(model, rows))
        each = [rlag_loss(next(means), list(islice(means, len(pair.answers))), self._settings) for pair in batch]
        losses.append((loss := torch.stack(each).mean()).item())
        return loss
