"""Training the grounded PRM on labelled steps."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel, set_seed

from rlprm.errors import UserError
from rlprm.models.loading import bf16_is_fast, explaining_load_errors, load_tokenizer
from rlprm.scorers.classifier import GroundedPRM, ReadingSettings
from rlprm.scorers.windows import TOKEN_TYPES, Window
from rlprm.trainers.supervised import fit
from rlprm.types import LabelledTrace, Passage

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 200
_USABLE_AUROC = 0.65

Example = tuple[list[Window], bool]


class PrmTraining(ReadingSettings):
    backbone: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """An encoder of the BERT family."""
    traces: int = Field(default=2000, gt=0)
    """How many gold solutions are drawn for labelling; most get one planted error."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=16, gt=0)
    learning_rate: float = Field(default=2e-4, gt=0)
    seed: int = Field(default=0, ge=0)
    """Apart from the run's seed, so that runs can share a PRM."""


def train_prm(traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], settings: PrmTraining) -> GroundedPRM:
    set_seed(settings.seed)
    reading = ReadingSettings(max_tokens=settings.max_tokens, evidence=settings.evidence)
    prm = GroundedPRM(_load_backbone(settings), load_tokenizer(settings.backbone), knowledge, reading)
    held_out = min(len(traces) // 20, _MOST_HELD_OUT)
    examples, dropped = step_examples(prm, traces[held_out:])
    if not examples:
        raise UserError(
            f"No labelled step fits the PRM's {settings.max_tokens} tokens. Raise `prm.training.max_tokens`."
        )
    if dropped:
        logger.warning(
            "%d labelled steps are dropped: they, or a step before them, exceed `prm.training.max_tokens`.", dropped
        )

    def best_window_loss(model: PreTrainedModel, batch: list[Example]) -> Tensor:
        inputs = prm.builder.collate([window for windows, _ in batch for window in windows], model.device)
        logits = model(**inputs).logits[:, 0].float().split([len(windows) for windows, _ in batch])
        best = torch.stack([step.max() for step in logits])
        return nn.functional.binary_cross_entropy_with_logits(best, best.new_tensor([label for _, label in batch]))

    fit(
        "PRM",
        prm.model,
        examples,
        best_window_loss,
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=0.1,
        seed=settings.seed,
        bf16=bf16_is_fast(),
    )
    _report_quality(prm, traces[:held_out])
    return prm


def step_examples(prm: GroundedPRM, traces: Sequence[LabelledTrace]) -> tuple[list[Example], int]:
    """An example for each labelled step that the PRM can read, and the number that it cannot."""
    examples: list[Example] = []
    dropped = 0
    for labelled in traces:
        steps = prm.read(labelled.trace)
        pairs = zip(steps, labelled.labels, strict=False)
        examples += [(windows, label) for (_, windows), label in pairs if label is not None]
        dropped += sum(label is not None for label in labelled.labels[len(steps) :])
    return examples, dropped


def _report_quality(prm: GroundedPRM, held_out: Sequence[LabelledTrace]) -> None:
    """Training can settle on one score for every step, and RL would then go on as if it had no PRM."""
    verdicts = prm.score([labelled.trace for labelled in held_out])
    pairs = [
        pair for item, v in zip(held_out, verdicts, strict=True) for pair in zip(item.labels, v.scores, strict=True)
    ]
    pairs = [pair for pair in pairs if None not in pair]
    if len({label for label, _ in pairs}) < 2:
        return
    auroc = roc_auc_score(*zip(*pairs, strict=True))
    logger.info("The PRM's AUROC is %.2f on %d steps of traces that it was not trained on.", auroc, len(pairs))
    if auroc < _USABLE_AUROC:
        logger.warning("It has learnt little. Raise `prm.training.traces`, or lower `prm.training.learning_rate`.")


def _backbone_config(settings: PrmTraining) -> Any:
    """The backbone's config, if it can serve."""
    with explaining_load_errors(settings.backbone):
        config = AutoConfig.from_pretrained(settings.backbone, num_labels=1)
    if not getattr(config, "type_vocab_size", 0):
        raise UserError(
            f"prm.training.backbone: {settings.backbone} has no token types. Use a BERT, RoBERTa or ELECTRA encoder."
        )
    limit = config.max_position_embeddings - (2 if "roberta" in config.model_type else 0)
    if settings.max_tokens > limit:
        raise UserError(f"prm.training.max_tokens: {settings.backbone} reads at most {limit} tokens. Lower it.")
    return config


def _load_backbone(settings: PrmTraining) -> PreTrainedModel:
    config = _backbone_config(settings)
    # Each example is seen about once, and on a CPU drawing dropout masks takes a large share of a step.
    config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    with explaining_load_errors(settings.backbone):
        model = AutoModelForSequenceClassification.from_pretrained(
            settings.backbone, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
        )
    # Each new token type starts near the segment embedding that it refines.
    embeddings = model.base_model.embeddings
    embeddings.word_embeddings.requires_grad_(False)  # words that training never shows must stay comparable
    segments = embeddings.token_type_embeddings.weight.detach()
    types = segments[torch.arange(TOKEN_TYPES) % 2 % len(segments)]
    types[2:] += 0.02 * torch.randn(TOKEN_TYPES // 2 - 1, types.size(1)).repeat_interleave(2, dim=0)
    embeddings.token_type_embeddings = nn.Embedding.from_pretrained(types, freeze=False)
    model.config.type_vocab_size = TOKEN_TYPES
    return model
