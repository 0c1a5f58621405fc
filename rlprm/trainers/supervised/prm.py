"""Training a classifier PRM on labelled steps."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import ceil, isnan, nan
from typing import Any, Literal

import torch
from peft import LoraConfig, get_peft_model
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel, set_seed

from rlprm.errors import UserError
from rlprm.metrics.probabilities import Forecasts
from rlprm.metrics.steps import counted_steps
from rlprm.models.loading import LoraSettings, bf16_is_fast, load_tokenizer
from rlprm.scorers.classifier import STEP, TRAJECTORY, Classifier, ReadingSettings
from rlprm.trainers.supervised.backbones import load_backbone
from rlprm.trainers.supervised.fit import fit
from rlprm.trainers.supervised.renaming import Renamer
from rlprm.types import LabelledTrace, Passage

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 200
_USABLE_AUROC = 0.65
_FEWEST_OF_A_CLASS = 8
_SMALLEST_SHARE, _ENOUGH_OF_A_CLASS = 0.02, 200


class ClassifierTraining(ReadingSettings):
    backbone: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """An encoder of the BERT family, or a causal language model."""
    lora: LoraSettings | None = None
    """null trains all weights. An adapter is merged before the PRM is saved."""
    supervision: Literal["steps", "outcome"] = "steps"
    """`outcome` labels every step with the trace's final result, which makes an outcome reward model."""
    trajectory_weight: float = Field(default=0.0, ge=0)
    """Above 0, a second head learns to score whole traces, and its loss has this weight."""
    rename: float = Field(default=0.0, ge=0, le=1)
    """The share of traces whose terms get other names. It teaches a PRM to judge terms that it has never seen."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=16, gt=0)
    """On each rank: steps for an encoder, and traces for a causal model."""
    learning_rate: float = Field(default=2e-4, gt=0)
    bf16: bool | None = None
    """By default where the device has it natively."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Apart from the run's seed, so that runs can share a PRM."""


@dataclass(frozen=True)
class Example:
    input: Any
    targets: tuple[float, ...]
    """For each of its steps; NaN where there is no label."""
    trajectory: float = nan


def train_prm(
    traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], settings: ClassifierTraining
) -> Classifier:
    check_labels(traces, settings)
    prm = untrained_prm(knowledge, settings)
    teach(prm, traces, settings)
    return prm


def check_labels(traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    if settings.supervision == "outcome":
        traces = _labelled_by_outcome(traces)
        check_classes((item.outcome for item in traces), "answers")
    check_classes(target for item in traces for target in step_targets(item))
    if settings.trajectory_weight:
        wholes = (item.outcome if item.trajectory is None else item.trajectory for item in traces)
        check_classes(wholes, "whole traces", "Give them `trajectory` or `outcome`, or set trajectory_weight to 0.")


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


def untrained_prm(knowledge: Sequence[Passage], settings: ClassifierTraining, heads: int = 1) -> Classifier:
    set_seed(settings.seed)
    heads += bool(settings.trajectory_weight)
    dtype = torch.bfloat16 if settings.lora and _in_bf16(settings) else torch.float32
    kind, model = load_backbone(settings.backbone, heads, settings.max_tokens, dtype)
    reading = ReadingSettings(**settings.model_dump(include=set(ReadingSettings.model_fields)))
    return kind(model, load_tokenizer(settings.backbone), knowledge, reading)


def teach(prm: Classifier, traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    trained, held_out = split_off_test(traces)
    if settings.supervision == "outcome":
        trained = _labelled_by_outcome(trained)
    examples, dropped = step_examples(prm, trained, settings.rename, settings.seed)
    warn_of_dropped(dropped)
    if not examples:
        raise UserError(
            f"No labelled step fits the PRM's {settings.max_tokens} tokens. Raise `prm.training.max_tokens`."
            if dropped
            else "No step has a label. Label more traces, or filter them less."
        )
    if dropped:
        targets = (target for example in examples for target in example.targets)
        check_classes(targets, "steps that it can read", "Raise `prm.training.max_tokens`.")
    if settings.trajectory_weight and all(isnan(example.trajectory) for example in examples):
        raise UserError("A trajectory head needs labels with `trajectory` or `outcome`. Set trajectory_weight to 0.")
    fit_classifier(prm, examples, partial(classifier_loss, prm, settings.trajectory_weight), settings)
    report_quality(prm, held_out)


def warn_of_dropped(steps: int) -> None:
    if steps:
        logger.warning(
            "%d labelled steps are dropped: they, or a step before them, exceed `prm.training.max_tokens`.", steps
        )


def fit_classifier(
    prm: Classifier, examples: Sequence[Any], loss: Callable[[Any, list[Any]], Tensor], settings: ClassifierTraining
) -> None:
    with _adapted(prm.model, settings.lora):
        fit(
            "PRM",
            prm.model,
            examples,
            loss,
            num_train_epochs=settings.epochs,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            warmup_steps=0.1,
            seed=settings.seed,
            bf16=_in_bf16(settings),
        )


def step_examples(
    prm: Classifier, traces: Sequence[LabelledTrace], rename: float = 0.0, seed: int = 0
) -> tuple[list[Example], int]:
    """An example for each input that holds a label, and the number of labelled steps that the PRM cannot read."""
    examples: list[Example] = []
    dropped = 0
    evidence = [prm.evidence(labelled.trace) for labelled in traces]
    renamer = Renamer((passage for own in evidence for passages in own for passage in passages), rename, seed)
    for labelled, found in zip(traces, evidence, strict=True):
        targets = iter(step_targets(labelled))
        inputs = prm.inputs(*renamer(labelled.trace, found))
        own = [Example(each, tuple(islice(targets, each.steps))) for each in inputs]
        unread = list(targets)
        whole = labelled.outcome if labelled.trajectory is None else labelled.trajectory
        if own and not unread and whole is not None and prm.model.config.num_labels > TRAJECTORY:
            own[-1] = replace(own[-1], trajectory=float(whole))
        examples += [each for each in own if not all(map(isnan, (*each.targets, each.trajectory)))]
        dropped += sum(not isnan(target) for target in unread)
    return examples, dropped


def classifier_loss(prm: Classifier, trajectory_weight: float, model: nn.Module, batch: list[Example]) -> Tensor:
    """A mean over examples of each one's own mean, so that ranks with equal batches have equal weights."""
    logits = prm.logits(model, [example.input for example in batch]).split([len(each.targets) for each in batch])
    losses = []
    for own, example in zip(logits, batch, strict=True):
        losses.append(known_cross_entropy(own[:, STEP], example.targets))
        if trajectory_weight:
            losses.append(trajectory_weight * known_cross_entropy(own[-1:, TRAJECTORY], [example.trajectory]))
    return torch.stack(losses).sum() / len(batch)


def known_cross_entropy(logits: Tensor, targets: Sequence[float]) -> Tensor:
    """The mean over the targets that are not NaN."""
    wanted = logits.new_tensor(targets)
    known = ~wanted.isnan()
    total = nn.functional.binary_cross_entropy_with_logits(logits[known], wanted[known], reduction="sum")
    return total / known.sum().clamp(min=1)


def step_targets(labelled: LabelledTrace) -> list[float]:
    return [nan if target is None else float(target) for target in labelled.soft or labelled.labels]


def _labelled_by_outcome(traces: Sequence[LabelledTrace]) -> list[LabelledTrace]:
    if all(item.outcome is None for item in traces):
        raise UserError("supervision: outcome needs labels that say whether each final answer is right, as `outcome`.")
    return [replace(item, labels=(item.outcome,) * len(item.labels), soft=(), trajectory=None) for item in traces]


def split_off_test(traces: Sequence[LabelledTrace]) -> tuple[Sequence[LabelledTrace], Sequence[LabelledTrace]]:
    """A twentieth of each part of the data, at most, since a file may be sorted."""
    count = min(len(traces) // 20, _MOST_HELD_OUT)
    held = set(range(0, len(traces), len(traces) // count)[:count]) if count else set()
    return [item for place, item in enumerate(traces) if place not in held], [traces[place] for place in sorted(held)]


def _in_bf16(settings: ClassifierTraining) -> bool:
    return bf16_is_fast() if settings.bf16 is None else settings.bf16


@contextmanager
def _adapted(model: PreTrainedModel, lora: LoraSettings | None) -> Iterator[None]:
    """LoRA on the backbone for the length of the block. The head and the token types are trained whole."""
    if lora is None:
        yield
        return
    try:
        adapter = get_peft_model(model.base_model, LoraConfig(**lora.model_dump()))
    except ValueError as error:
        raise UserError(f"lora: {error}") from None
    for name, weight in model.named_parameters():
        weight.requires_grad |= "token_type_embeddings" in name
    dtype = model.dtype
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    yield
    adapter.merge_and_unload()
    model.to(dtype)


def report_quality(prm: Classifier, held_out: Sequence[LabelledTrace]) -> None:
    """Training can settle on one score for every step, and RL would then go on as if it had no PRM."""
    if prm.model.device.type == "cpu" and torch.cuda.is_available():  # after DeepSpeed, it is in the host's memory
        return
    verdicts = prm.score([labelled.trace for labelled in held_out])
    counted = counted_steps([(labelled, verdict.scores) for labelled, verdict in zip(held_out, verdicts, strict=True)])
    steps = [(step.score, step.label) for step in counted if step.score is not None]
    if (auroc := Forecasts(steps).auroc()) is None:
        return
    logger.info("The PRM's AUROC is %.2f on %d steps of traces that it was not trained on.", auroc, len(steps))
    if auroc < _USABLE_AUROC:
        logger.warning("It has learnt little. Label more traces, or lower its learning rate.")
