"""Training a generative judge: SFT on critiques, then GRPO on its verdicts (StepWiser)."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from accelerate import PartialState
from more_itertools import interleave, partition
from pydantic import Field
from transformers import set_seed
from trl import GRPOConfig

from rlprm.errors import UserError
from rlprm.models.loading import LoraSettings, bf16_is_fast, load_policy, load_tokenizer, unsharded
from rlprm.rollout.prompts import Prompter
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.judge import CUE, NO, YES, JudgeSettings, read_verdict, step_prompt
from rlprm.scorers.saved import SavedPrm
from rlprm.settings import Settings
from rlprm.trainers.callbacks.progress import show_progress
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.trainers.supervised.examples import check_classes
from rlprm.trainers.supervised.fit import COMMON_ARGUMENTS
from rlprm.trainers.supervised.warm_start import Example, WarmStartSettings, fine_tune
from rlprm.types import LabelledTrace, Passage


class VerdictTraining(Settings):
    updates: int = Field(default=100, ge=0)
    prompts: int = Field(default=8, gt=0)
    """For each update, on each rank."""
    samples: int = Field(default=4, ge=2)
    learning_rate: float = Field(default=1e-5, gt=0)


class JudgeTraining(Settings):
    backbone: str = Field(min_length=1)
    """A chat model."""
    lora: LoraSettings | None = LoraSettings()
    evidence: EvidenceSettings = JudgeSettings.model_fields["evidence"].default
    max_tokens: int = Field(default=256, gt=0)
    """For a critique."""
    sft: WarmStartSettings | None = WarmStartSettings(examples=1000, learning_rate=2e-4)
    grpo: VerdictTraining = VerdictTraining()
    seed: int = Field(default=0, ge=0, lt=2**32)


@dataclass(frozen=True)
class JudgeExample:
    prompt: str
    critique: str
    label: bool


def train_judge(
    traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], settings: JudgeTraining, folder: Path
) -> None:
    """Every rank must call it."""
    check_classes(label for item in traces for label in item.labels)
    cases = balanced_examples(traces, Retriever(knowledge, settings.evidence), settings.seed)
    prompter, ranks = Prompter(load_tokenizer(settings.backbone), system=None), PartialState()
    options = {"dtype": "bfloat16" if bf16_is_fast() and settings.lora else "float32"}
    start = settings.backbone
    if settings.sft:
        set_seed(settings.seed)
        with unsharded():
            model = load_policy(start, settings.lora, options)
        examples = [_tokenize(prompter, case) for case in cases[: settings.sft.examples]]
        fine_tune(model, examples, settings.sft, seed=settings.seed, bf16=bf16_is_fast())
        start = str(folder / "sft" if settings.grpo.updates else folder)
        if ranks.is_main_process:
            model.save_pretrained(start)
            prompter.tokenizer.save_pretrained(start)
        del model
        ranks.wait_for_everyone()
    elif not settings.grpo.updates:
        raise UserError("With `sft` null and grpo.updates 0, there is nothing to train. Set one of them.")
    if settings.grpo.updates:
        args = _grpo_arguments(settings, folder)
        rows = [{"prompt": prompter.plain(case.prompt), "label": case.label} for case in cases]
        set_seed(settings.seed)
        model = load_policy(start, settings.lora, options)
        trainer = GRPOTrainer(model, right_verdict, args, rows, processing_class=prompter.tokenizer)
        show_progress(trainer, "Judge")
        trainer.train()
        trainer.save_model(str(folder))
    if ranks.is_main_process:
        shutil.rmtree(folder / "sft", ignore_errors=True)
        reading = {"evidence": settings.evidence.model_dump(), "max_tokens": settings.max_tokens}
        SavedPrm(folder, "judge", reading).write(knowledge)


def balanced_examples(traces: Sequence[LabelledTrace], retriever: Retriever, seed: int) -> list[JudgeExample]:
    """As many right steps as wrong ones, in turn. Trained on more of one, a judge learns to say that."""
    steps = [(item, index) for item in traces for index, label in enumerate(item.labels) if label is not None]
    wrong, right = map(list, partition(lambda step: step[0].labels[step[1]], steps))
    size, rng = min(len(right), len(wrong)), Random(seed)
    return [_example(*step, retriever) for step in interleave(rng.sample(right, size), rng.sample(wrong, size))]


def right_verdict(completions: list[Any], label: list[bool], **_: Any) -> list[float]:
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [float(read_verdict(text) == wanted) for text, wanted in zip(texts, label, strict=True)]


def _example(item: LabelledTrace, index: int, retriever: Retriever) -> JudgeExample:
    """A step with no critique recalls its first passage. To state a finding too would make the verdict a mere echo."""
    steps, label = item.trace.steps, bool(item.labels[index])
    evidence = retriever.evidence(item.trace.query, steps[index], steps[:index])
    recalled = [f"The evidence says: {passage.text.partition('. ')[0].rstrip('.')}." for passage in evidence[:1]]
    critique = (item.critiques and item.critiques[index]) or "".join(recalled)
    return JudgeExample(step_prompt(item.trace, index, evidence), critique, label)


def _tokenize(prompter: Prompter, case: JudgeExample) -> Example:
    reply = (*prompter.encode_text(f"{case.critique}\n{CUE}{YES if case.label else NO}"), prompter.end_token)
    return prompter.encode(prompter.plain(case.prompt)), reply, [True] * len(reply)


def _grpo_arguments(settings: JudgeTraining, folder: Path) -> GRPOConfig:
    grpo, on_gpu = settings.grpo, torch.cuda.is_available()
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=grpo.updates,
        num_generations=grpo.samples,
        per_device_train_batch_size=grpo.samples,
        gradient_accumulation_steps=grpo.prompts,
        learning_rate=grpo.learning_rate,
        lr_scheduler_type="constant",
        max_completion_length=settings.max_tokens,
        epsilon_high=0.28,
        seed=settings.seed,
        bf16=bf16_is_fast(),
        use_cpu=not on_gpu,
        activation_checkpointing=on_gpu,
        save_strategy="no",
        report_to="none",
        **COMMON_ARGUMENTS,
    )
