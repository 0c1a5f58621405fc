"""One contestant of step.py: a trainer in a process of its own, which takes a step whenever it is told to."""

import random
import resource
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
import trl
from datasets import Dataset
from trl.chat_template_utils import add_response_schema, qwen2_5_chat_template

import rlprm
from rlprm.config.resolve import read_recipe
from rlprm.models import cpu
from rlprm.models.loading import LoraSettings, load_policy, load_tokenizer
from rlprm.pipeline.loading import make_prompter
from rlprm.pipeline.stages import ready_prm, starting_policy
from rlprm.pipeline.train.rl import prepare
from rlprm.tasks.answers import grade
from rlprm.types import Call

MOST_STEPS = 64
REPLY_TOKENS = 64
"""A tool's output, with the chat template's markup around it."""


@dataclass(frozen=True)
class Shape:
    prompt: int
    completion: int
    """The policy's tokens in each rollout."""
    group: int
    tree: bool = False
    """Ours forks its group from two chains. TRL has no trees, and samples as many whole rollouts."""
    turns: int = 1
    """Each but the last ends in a tool call."""
    groups: int = 1

    @property
    def length(self):
        return self.completion + (self.turns - 1) * REPLY_TOKENS


@dataclass(frozen=True)
class Entry:
    stock: bool
    model: str
    shape: Shape | None
    """None for the quick start's own batches."""
    bf16: bool
    lora: bool
    micro_batch: int
    attention: str = "sdpa"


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


def random_words(tokenizer, length, seed):
    """Text of exactly that many tokens. It keeps the policy unsure, so that completions part ways at once."""
    words = (tokenizer.decode([index]) for index in random.Random(seed).choices(range(1000, 9000), k=4 * length))
    text = "".join(word for word in words if word[0] == " " and word[1:].isalpha())
    return tokenizer.decode(tokenizer(text).input_ids[:length])


def synthetic(entry, stepper):
    shape, tokenizer = entry.shape, load_tokenizer(entry.model)
    settings = {"num_generations": shape.group, "generation_batch_size": shape.group * shape.groups}
    settings["max_completion_length"] = shape.length if entry.stock else shape.completion
    if entry.stock:
        settings["generation_kwargs"] = dict.fromkeys(
            ["min_new_tokens", "max_new_tokens"], shape.completion // shape.turns
        )
    options = {"processing_class": tokenizer}
    if shape.tree and not entry.stock:
        options |= {"tree": rlprm.TreeSettings(forks=3), "steps": rlprm.StepSettings(min_tokens=8, max_tokens=16)}
    prompts = [random_words(tokenizer, shape.prompt, seed) for seed in range(MOST_STEPS)]
    if shape.turns > 1:
        options["tools"] = [always_called_tool(tokenizer)]
        settings |= {"max_tool_calling_iterations": shape.turns - 1} if entry.stock else {}
        markup = len(tokenizer.apply_chat_template([user("")], options["tools"], add_generation_prompt=True).input_ids)
        prompts = [[user(random_words(tokenizer, shape.prompt - markup, seed))] for seed in range(MOST_STEPS)]
    return entry.model, [{"prompt": prompt} for prompt in prompts], [stepper.by_position], settings, options


def user(text):
    return {"role": "user", "content": text}


def always_called_tool(tokenizer):
    """A tool with a new output each time. The tokenizer is made to read every turn as a call to it."""
    tokenizer.chat_template = qwen2_5_chat_template
    add_response_schema(tokenizer)
    call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
    tokenizer.parse_response = lambda *_, **__: {"role": "assistant", "content": "", "tool_calls": [call]}
    markup = (
        len(
            tokenizer(
                "\n<|im_start|>user\n<tool_response>\na\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
            ).input_ids
        )
        - 1
    )
    seeds = count(MOST_STEPS)

    def look_up() -> str:
        """Fetches a passage."""
        return random_words(tokenizer, REPLY_TOKENS - markup, next(seeds))

    return look_up


def fix_lengths(trainer, shape):
    """No end token stops a rollout, and each turn is as long as TRL's."""
    (collector,) = trainer.collectors
    chains = replace(trainer.chains, sampling=replace(trainer.chains.sampling, end_tokens=()))
    strategy = replace(collector.phase.strategy, chains=chains) if shape.tree else chains
    collector.phase = replace(collector.phase, strategy=strategy)
    if toolbox := chains.prompter.toolbox:
        last_turn = shape.prompt + shape.length - shape.completion // shape.turns - REPLY_TOKENS // 2
        toolbox.dialect.stops = lambda ids: len(ids) == shape.completion // shape.turns
        toolbox.dialect.find_calls = lambda _, __, prefix: [(0, Call("look_up", {}))] * (len(prefix) < last_turn)


def quick_start(entry):
    job = prepare(*read_recipe("fin_grpo", {}))
    names = ("num_generations", "generation_batch_size", "max_completion_length", "temperature")
    settings = {name: getattr(job.args, name) for name in names}
    policy, problems = starting_policy(job), job.data.train[: 4 * MOST_STEPS]
    if not entry.stock:
        prm = ready_prm(job, job.recipe.rewards[1].prm, policy).open()
        return policy, problems, [rlprm.OutcomeReward(), rlprm.ProcessReward(prm)], settings, {}

    def outcome(completions, answer, **_):
        return [float(grade(turn[0]["content"], gold).correct) for turn, gold in zip(completions, answer, strict=True)]

    prompter = make_prompter(job.recipe, job.tools)
    return (
        policy,
        [{"prompt": prompter.prompt(p), "answer": p.reference.answer} for p in problems],
        [outcome],
        settings,
        {},
    )


def work(entry, pipe):
    transformers.logging.disable_progress_bar()
    stepper = Stepper(pipe)
    name, rows, rewards, settings, options = synthetic(entry, stepper) if entry.shape else quick_start(entry)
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
    model = load_policy(
        name, LoraSettings() if entry.lora else None, {"dtype": dtype, "attn_implementation": entry.attention}
    )
    if entry.stock:
        trainer = trl.GRPOTrainer(model, rewards, args, Dataset.from_list(rows), callbacks=[stepper], **options)
        stepper.time(trainer, "_generate", "sampling")
        stepper.time(trainer, "_calculate_rewards", "scoring")
    else:
        trainer = rlprm.GRPOTrainer(model, rewards, args, rows, callbacks=[stepper], **options)
        stepper.time(trainer, "_generate_and_score_completions", "collecting")
        stepper.time(trainer.collectors[0].rewards, "score", "scoring")
        if entry.shape:
            fix_lengths(trainer, entry.shape)
    head = model.get_output_embeddings().weight.numel()
    pipe.send({"head": head, "body": model.num_parameters(exclude_embeddings=True)})
    trainer.train()
