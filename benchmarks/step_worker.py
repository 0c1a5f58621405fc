"""One contestant of step.py: a trainer in a process of its own, which takes a step whenever it is told to."""

import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
import trl
from datasets import Dataset

import rlprm
from rlprm.models import cpu
from rlprm.models.loading import LoraSettings, load_policy, load_tokenizer
from rlprm.pipeline.job import prepare
from rlprm.pipeline.resolve import read_recipe
from rlprm.pipeline.stages import make_prompter, prm_folder, starting_policy
from rlprm.tasks.answers import grade

MOST_STEPS = 64


@dataclass(frozen=True)
class Entry:
    stock: bool
    model: str
    shape: tuple[int, int, int] | None
    """Prompt tokens, completion tokens and group size; None for the quick start's own batches."""
    bf16: bool
    lora: bool
    micro_batch: int


class Stepper(transformers.TrainerCallback):
    """Waits for the word before each step, and reports the step's cost after it."""

    def __init__(self, pipe):
        self.pipe, self.seconds, self.completions = pipe, Counter(), []

    def time(self, owner, method, phase):
        original = getattr(owner, method)

        def timed(*args, **kwargs):
            start = now()
            result = original(*args, **kwargs)
            self.seconds[phase] += now() - start
            return result

        setattr(owner, method, timed)

    def by_position(self, completion_ids, **_):
        """In a group of even size, no rollout has the mean of these rewards, so none has a zero advantage."""
        self.completions = completion_ids
        return list(range(len(completion_ids)))

    def on_step_begin(self, args, state, control, **_):
        self.pipe.send("ready")
        self.kernels = nullcontext() if self.pipe.recv() else patch.object(cpu, "is_tuned", lambda _: False)
        self.kernels.__enter__()
        self.seconds.clear()
        self.start = now()

    def on_step_end(self, args, state, control, **_):
        total = now() - self.start
        self.kernels.__exit__(None, None, None)
        scoring, sampling = self.seconds["scoring"], self.seconds["sampling"]
        sampling = sampling or self.seconds["collecting"] - scoring
        prefixes = {tuple(ids[:end]) for ids in self.completions for end in range(1, len(ids) + 1)}
        self.pipe.send(
            {"step": total, "sampling": sampling, "scoring": scoring, "update": total - sampling - scoring}
            | {"memory": peak_gigabytes(), "tokens": sum(map(len, self.completions)), "distinct_tokens": len(prefixes)}
        )


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gigabytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def random_prompts(tokenizer, length):
    """Random words keep the policy unsure, so that completions part ways at once."""
    words = [
        text for index in range(1000, 9000) if (text := tokenizer.decode([index]))[0] == " " and text[1:].isalpha()
    ]
    rng = random.Random(0)
    prompts = ["".join(rng.choices(words, k=length)) for _ in range(MOST_STEPS)]
    return [{"prompt": tokenizer.decode(tokenizer(prompt).input_ids[:length])} for prompt in prompts]


def synthetic(entry, stepper):
    prompt_tokens, completion_tokens, group = entry.shape
    settings = {"num_generations": group, "generation_batch_size": group, "max_completion_length": completion_tokens}
    if entry.stock:
        settings["generation_kwargs"] = {"min_new_tokens": completion_tokens}
    return entry.model, random_prompts(load_tokenizer(entry.model), prompt_tokens), [stepper.by_position], settings


def quick_start(entry):
    job = prepare(*read_recipe("fin_grpo", {}))
    names = ("num_generations", "generation_batch_size", "max_completion_length", "temperature")
    settings = {name: getattr(job.args, name) for name in names}
    policy, problems = starting_policy(job.recipe, job.data.train), job.data.train[: 4 * MOST_STEPS]
    if not entry.stock:
        prm = rlprm.GroundedPRM.load(prm_folder(job.recipe.rewards[1].prm, job.data.train))
        return policy, problems, [rlprm.OutcomeReward(), rlprm.ProcessReward(prm)], settings

    def outcome(completions, answer, **_):
        return [float(grade(turn[0]["content"], gold).correct) for turn, gold in zip(completions, answer, strict=True)]

    prompter = make_prompter(job.recipe)
    return policy, [{"prompt": prompter.prompt(p), "answer": p.reference.answer} for p in problems], [outcome], settings


def work(entry, pipe):
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()
    stepper = Stepper(pipe)
    name, rows, rewards, settings = synthetic(entry, stepper) if entry.shape else quick_start(entry)
    args = trl.GRPOConfig(
        str(Path(tempfile.gettempdir(), "rlprm-step-benchmark")),
        per_device_train_batch_size=entry.micro_batch,
        gradient_accumulation_steps=settings["generation_batch_size"] // entry.micro_batch,
        max_steps=MOST_STEPS,
        shuffle_dataset=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=entry.bf16,
        activation_checkpointing=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    dtype = "bfloat16" if entry.bf16 and entry.lora else "float32"
    model = load_policy(name, LoraSettings() if entry.lora else None, {"dtype": dtype})
    if entry.stock:
        trainer = trl.GRPOTrainer(model, rewards, args, Dataset.from_list(rows), callbacks=[stepper])
        stepper.time(trainer, "_generate", "sampling")
        stepper.time(trainer, "_calculate_rewards", "scoring")
    else:
        trainer = rlprm.GRPOTrainer(model, rewards, args, rows, callbacks=[stepper])
        stepper.time(trainer, "_generate_and_score_completions", "collecting")
        stepper.time(trainer.collector.panel, "score", "scoring")
        if entry.shape:
            chains = trainer.collector.chains
            trainer.collector.chains = replace(chains, sampling=replace(chains.sampling, end_tokens=()))
    head = model.get_output_embeddings().weight.numel()
    pipe.send({"head": head, "body": model.num_parameters(exclude_embeddings=True)})
    trainer.train()
