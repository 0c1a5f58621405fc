"""Training a classifier PRM on labelled steps, and an agent, whose second head learns from a teacher's margins."""

import logging
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from math import inf, isnan, nan
from random import Random
from statistics import median
from typing import Any, Literal, Self

import torch
from more_itertools import sliced
from pydantic import Field, model_validator
from scipy.special import logit
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedModel, set_seed

from rlprm.errors import UserError
from rlprm.metrics.steps import BinaryScores, counted_steps
from rlprm.models.loading import LoraSettings, add_lora, bf16_is_fast, explaining_load_errors, load_tokenizer, unsharded
from rlprm.runs.ranks import under_deepspeed
from rlprm.scorers.agent import Agent
from rlprm.scorers.base import last_step_scorer
from rlprm.scorers.classifier import (
    STEP,
    TOKEN_TYPES,
    TRAJECTORY,
    CausalPRM,
    Classifier,
    GroundedPRM,
    ReadingSettings,
    has_token_types,
)
from rlprm.scorers.forest import ForestPRM, ForestSettings
from rlprm.scorers.judge import Judge
from rlprm.settings import Settings
from rlprm.trainers.supervised.examples import (
    PrmExample,
    TraceTargets,
    balance_within_questions,
    check_classes,
    hold_out,
    labelled_by_outcome,
    step_examples,
    trajectory_label,
)
from rlprm.trainers.supervised.fit import fit
from rlprm.trainers.supervised.forest import train_forest
from rlprm.types import LabelledTrace, Passage, Trace

logger = logging.getLogger(__name__)

_USABLE_AUROC = 0.65
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
_SCORED_TOGETHER = 64
_EDGE = 1e-4

Teacher = Classifier | Judge


class ClassifierTraining(ReadingSettings):
    backbone: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """An encoder, a causal language model, or `forest`: decision trees for arithmetic on reports."""
    lora: LoraSettings | None = None
    """null trains all weights. An adapter is merged before the PRM is saved."""
    supervision: Literal["steps", "outcome"] = "steps"
    """`outcome` labels every step with the trace's final result, which makes an outcome reward model."""
    trajectory_weight: float = Field(default=0.0, ge=0)
    """Above 0, a second head learns to score whole traces, and its loss has this weight."""
    rename: float = Field(default=0.0, ge=0, le=1)
    """The share of traces whose terms get other names. It teaches a PRM to judge terms that it has never seen."""
    balance: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    """Weigh right and wrong steps equally within each question, and count shared steps once. By default in a forest."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=16, gt=0)
    """Steps for an encoder, and traces for a causal model. A recipe's ranks share it; in `prm train`, each has it."""
    learning_rate: float = Field(default=2e-4, gt=0)
    bf16: bool | None = None
    """By default where the device has it natively."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Apart from the run's seed, so that runs can share a PRM."""

    @model_validator(mode="after")
    def _suits_a_forest(self) -> Self:
        if self.is_forest and (
            unused := [key for key in ("lora", "trajectory_weight", "rename") if getattr(self, key)]
        ):
            raise ValueError(f"a forest takes no `{unused[0]}`")
        return self

    @property
    def is_forest(self) -> bool:
        return self.backbone == ForestPRM.kind

    def check_knowledge(self, has_knowledge: bool) -> None:
        if self.is_forest and has_knowledge:
            raise UserError("A forest reads the problem's context, and no knowledge base. Leave `knowledge` out.")

    @property
    def uses_bf16(self) -> bool:
        return bf16_is_fast() if self.bf16 is None else self.bf16


class AgentSettings(Settings):
    threshold: float = Field(default=0.0, ge=0, le=1)
    """It searches where its search head says at least this. 0 always searches."""
    closed_book: float = Field(default=0.3, gt=0, lt=1)
    """The share of training steps that are shown without the knowledge base. The search head learns on those."""


def train_prm(
    traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], settings: ClassifierTraining
) -> Classifier | ForestPRM:
    settings.check_knowledge(bool(knowledge))
    check_labels(traces, settings)
    if not settings.is_forest:
        fit_prm(prm := untrained_prm(knowledge, settings), traces, settings)
        return prm
    trained, held_out = _split(traces, settings)
    reading = ForestSettings(with_context=bool(settings.evidence.report or settings.evidence.operands))
    forest = train_forest(trained, reading, settings.balance is not False, settings.seed)
    _report_quality(forest, held_out)
    return forest


def _split(traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> tuple[Sequence[LabelledTrace], ...]:
    trained, held_out = hold_out(traces)
    return labelled_by_outcome(trained) if settings.supervision == "outcome" else trained, held_out


def check_labels(traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    if settings.supervision == "outcome":
        traces = labelled_by_outcome(traces)
        check_classes((item.outcome for item in traces), "answers")
    check_classes(target for item in traces for target in item.soft or item.labels)
    if settings.trajectory_weight:
        remedy = "Give them `trajectory` or `outcome`, or set trajectory_weight to 0."
        check_classes(map(trajectory_label, traces), "whole traces", remedy)


def untrained_prm(knowledge: Sequence[Passage], settings: ClassifierTraining, heads: int = 1) -> Classifier:
    set_seed(settings.seed)
    # DeepSpeed would cast them anyway, and keeps its own float32 copy. Each rank holds the whole model meanwhile.
    is_halved = settings.uses_bf16 and (settings.lora or under_deepspeed())
    name, dtype = settings.backbone, torch.bfloat16 if is_halved else torch.float32
    with explaining_load_errors(name):
        config = AutoConfig.from_pretrained(name, num_labels=heads + bool(settings.trajectory_weight))
    kind = _kind(name, config)
    limit = getattr(config, "max_position_embeddings", inf) - (2 if "roberta" in config.model_type else 0)
    if settings.max_tokens > limit:
        raise UserError(f"prm.training.max_tokens: {name} reads at most {limit} tokens. Lower it.")
    # Each example is seen about once, and on a CPU drawing dropout masks takes a large share of a step.
    config.update(dict.fromkeys(_DROPOUTS, 0.0))
    with explaining_load_errors(name), unsharded():
        model = kind.loader.from_pretrained(name, config=config, dtype=dtype, ignore_mismatched_sizes=True)
    if has_token_types(config):
        _add_match_types(model)
    reading = ReadingSettings(**settings.model_dump(include=set(ReadingSettings.model_fields)))
    return kind(model, load_tokenizer(name), knowledge, reading)


def _kind(name: str, config: Any) -> type[Classifier]:
    if has_token_types(config) or (type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder):
        return GroundedPRM
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return CausalPRM
    raise UserError(f"prm.training.backbone: {name} is neither an encoder, such as BERT, nor a causal model.")


def _add_match_types(model: PreTrainedModel) -> None:
    """Each new token type starts near the segment embedding that it refines."""
    embeddings = model.base_model.embeddings
    embeddings.word_embeddings.requires_grad_(False)  # words that training never shows must stay comparable
    segments = embeddings.token_type_embeddings.weight.detach()
    types = segments[torch.arange(TOKEN_TYPES) % 2 % len(segments)]
    types[2:] += 0.02 * torch.randn(TOKEN_TYPES // 2 - 1, types.size(1)).repeat_interleave(2, dim=0)
    embeddings.token_type_embeddings = nn.Embedding.from_pretrained(types, freeze=False)
    model.config.type_vocab_size = TOKEN_TYPES


def fit_prm(prm: Classifier, traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    trained, held_out = _split(traces, settings)
    targets = [TraceTargets.of(item, with_trajectory=bool(settings.trajectory_weight)) for item in trained]
    if settings.balance:
        balance_within_questions(targets)
    examples, dropped = step_examples(prm, targets, settings.rename, settings.seed)
    if settings.balance:  # the loss takes each example's mean, which would undo it
        examples = [replace(each, weights=tuple(each.known_steps * w for w in each.weights)) for each in examples]
    if not examples:
        raise UserError(
            f"No labelled step fits the PRM's {settings.max_tokens} tokens. Raise `prm.training.max_tokens`."
            if dropped
            else "No step has a label. Label more traces, or filter them less."
        )
    if dropped:
        readable = (target for example in examples for target in example.steps)
        check_classes(readable, "steps that it can read", "Raise `prm.training.max_tokens`.")
    if settings.trajectory_weight and all(isnan(example.second_head[-1]) for example in examples):
        raise UserError("A trajectory head needs labels with `trajectory` or `outcome`. Set trajectory_weight to 0.")
    _fit(prm, examples, settings.trajectory_weight, settings)
    _report_quality(prm, held_out)


def _fit(prm: Classifier, examples: Sequence[PrmExample], second_weight: float, settings: ClassifierTraining) -> None:
    """Any LoRA is on the backbone, and is merged afterwards. The head and the token types are trained whole."""
    model, dtype = prm.model, prm.model.dtype
    if settings.lora:
        adapter = add_lora(model.base_model, settings.lora)
        for name, weight in model.named_parameters():
            weight.requires_grad |= "token_type_embeddings" in name
            weight.data = weight.data.float() if weight.requires_grad else weight.data
    loss = partial(classifier_loss, prm, second_weight)
    fit("PRM", model, examples, loss, settings, warmup_steps=0.1, seed=settings.seed, bf16=settings.uses_bf16)
    if settings.lora:
        adapter.merge_and_unload()
        model.to(dtype)


def classifier_loss(prm: Classifier, second_weight: float, model: nn.Module, batch: list[PrmExample]) -> Tensor:
    """A mean over examples of each one's own mean, so that ranks with equal batches have equal weights."""
    logits = prm.logits(model, [example.input for example in batch]).split([len(each.steps) for each in batch])
    losses = []
    for own, example in zip(logits, batch, strict=True):
        losses.append(_known_cross_entropy(own[:, STEP], example.steps, example.weights))
        if second_weight:
            losses.append(second_weight * _known_cross_entropy(own[:, TRAJECTORY], example.second_head))
    return torch.stack(losses).sum() / len(batch)


def _known_cross_entropy(logits: Tensor, targets: Sequence[float], weights: Sequence[float] = ()) -> Tensor:
    """The mean over the targets that are not NaN."""
    wanted = logits.new_tensor(targets)
    known = ~wanted.isnan()
    weight = logits.new_tensor(weights)[known] if weights else None
    total = nn.functional.binary_cross_entropy_with_logits(logits[known], wanted[known], weight, reduction="sum")
    return total / known.sum().clamp(min=1)


def _report_quality(prm: Classifier | ForestPRM, held_out: Sequence[LabelledTrace]) -> None:
    """Training can settle on one score for every step, and RL would then go on as if it had no PRM."""
    if isinstance(prm, Classifier) and prm.model.device.type == "cpu" and torch.cuda.is_available():
        return  # after DeepSpeed, it is in the host's memory
    verdicts = prm.score([labelled.trace for labelled in held_out])
    counted = counted_steps([(labelled, verdict.scores) for labelled, verdict in zip(held_out, verdicts, strict=True)])
    steps = [(step.score, step.label) for step in counted if step.score is not None]
    if (auroc := BinaryScores(steps).auroc()) is None:
        return
    logger.info("The PRM's AUROC is %.2f on %d steps for questions that it was not trained on.", auroc, len(steps))
    if auroc < _USABLE_AUROC:
        logger.warning("It has learnt little. Label more traces, or lower its learning rate.")


def train_agent(
    traces: Sequence[LabelledTrace],
    knowledge: Sequence[Passage],
    training: ClassifierTraining,
    settings: AgentSettings,
    teacher: Teacher | None = None,
) -> Agent:
    """Without a teacher, it learns to score on half of the traces, and is then its own teacher on the other half."""
    check_agent_training(training, bool(knowledge))
    if teacher is None:
        check_labels(traces, training)
    prm, rng = untrained_prm(knowledge, training, heads=2), Random(training.seed)
    traces, held_out = hold_out(traces)
    items = [TraceTargets.of(item) for item in rng.sample(traces, len(traces)) if item.labels]
    for item in items:
        item.closed_book = [rng.random() < settings.closed_book for _ in item.steps]
    if teacher is None:
        _fit_agent(prm, items[: len(items) // 2], training)
        prm.model.to(prm.placement.own_device())  # after DeepSpeed, it is in the host's memory
        items = items[len(items) // 2 :]
    else:
        _label_steps(teacher, items)
        check_classes(target for item in items for target in item.steps)
    _label_searches(teacher or prm, items)
    _fit_agent(prm, items, training)
    _report_quality(prm, held_out)
    return Agent(prm, settings.threshold)


def check_agent_training(training: ClassifierTraining, has_knowledge: bool) -> None:
    training.check_knowledge(has_knowledge)
    if not has_knowledge:
        raise UserError("An agent searches a knowledge base. Give it one, as `knowledge`.")
    if training.trajectory_weight or training.balance or training.supervision != "steps":
        raise UserError(
            "An agent learns from step labels alone. Leave out `trajectory_weight`, `balance` and `supervision`."
        )


def _fit_agent(prm: Classifier, items: Sequence[TraceTargets], training: ClassifierTraining) -> None:
    examples, _ = step_examples(prm, items, training.rename, training.seed)
    if not examples:
        raise UserError("Too few steps have a label and fit `max_tokens`. Label more traces, or name a teacher.")
    _fit(prm, examples, 1.0, training)


def _label_steps(teacher: Teacher, items: Sequence[TraceTargets]) -> None:
    """A trace that has no labels takes the teacher's verdicts with documents."""
    for batch in sliced(items, _SCORED_TOGETHER):
        bare = [item for item in batch if all(map(isnan, item.steps))]
        for item, verdict in zip(bare, teacher.score([item.trace for item in bare]), strict=True):
            item.steps = [nan if score is None else float(score >= 0.5) for score in verdict.scores]


def _label_searches(teacher: Teacher, items: Sequence[TraceTargets]) -> None:
    """A step is worth a search if the documents shift the teacher's margin by more than the median."""
    closed = ((item, index) for item in items for index, is_closed in enumerate(item.closed_book) if is_closed)
    places = [(item, index) for item, index in closed if not isnan(item.steps[index])]
    prefixes = [Trace(item.trace.query, item.trace.steps[: index + 1]) for item, index in places]
    blind = copy(teacher)
    blind.retriever = teacher.retriever.closed_book()
    shifts = list(map(margin_shift, _last_scores(blind, prefixes), _last_scores(teacher, prefixes)))
    if not (known := list(filterfalse(isnan, shifts))):
        raise UserError("The teacher scored no step, so the agent cannot learn when to search. Give more traces.")
    middle = median(known)
    logger.info("Documents shift the teacher's margin by a median of %.2f, over %d steps.", middle, len(known))
    for (item, index), shift in zip(places, shifts, strict=True):
        item.second_head[index] = shift if isnan(shift) else float(shift > middle)


def margin_shift(without: float | None, with_documents: float | None) -> float:
    """How far the documents move the log-odds that a step is right; NaN if a score is missing."""
    if without is None or with_documents is None:
        return nan
    first, second = (logit(min(max(each, _EDGE), 1 - _EDGE)) for each in (without, with_documents))
    return float(abs(first - second))


def _last_scores(teacher: Teacher, traces: Sequence[Trace]) -> Iterator[float | None]:
    for batch in sliced(traces, _SCORED_TOGETHER):
        yield from (v.scores[0] if v else None for v in last_step_scorer(teacher)(batch))
