"""A tiny random model of each family, with its real chat template, trained with steps, trees and tools.

Usage: families.py OUTPUT FAMILY...
"""

import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from fixed import config
from huggingface_hub import hf_hub_download
from one_update import ByLetter
from tiny import byte_tokenizer, causal_model

import rlprm
from rlprm.runs.ranks import join_ranks
from rlprm.types import GoldCall

# The architecture, TRL's copy of the chat template, and the token that ends a turn.
FAMILIES = {
    "llama3": ("llama", "llama3_1", "<|eot_id|>"),
    "qwen2.5": ("qwen2", "qwen2_5", "<|im_end|>"),
    "qwen3": ("qwen3", "qwen3", "<|im_end|>"),
    "gemma2": ("gemma2", "gemma", "<end_of_turn>"),
    "gemma3": ("gemma3_text", "gemma3", "<end_of_turn>"),
    "mistral": ("mistral", "mistral_v3", "</s>"),
    "phi": ("phi3", "phi3", "<|end|>"),
    "granite": ("granite", None, "<|end_of_text|>"),
    "moe": ("qwen3_moe", "qwen3", "<|im_end|>"),
}
_MARKUP = re.compile(r"<\|\w+\|>|</?tool_call>|<\w+_of_turn>|\[/?[A-Z_]+\]")


def tokenizer_of(family):
    _, name, end = FAMILIES[family]
    file = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    template = Path(file if name else hf_hub_download("ibm-granite/granite-4.0-350m", "chat_template.jinja"))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template.read_text()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": end})
    tokenizer.add_tokens(sorted(set(_MARKUP.findall(tokenizer.chat_template))))
    return tokenizer


class Trainer(rlprm.GRPOTrainer):
    """A random policy calls no tool, so a first turn is written for it. It samples the rest itself."""

    @contextmanager
    def _backend(self):
        toolbox, gold = self.chains.prompter.toolbox, GoldCall(tool="calculator", argument="1 + 2", result="3", step=0)

        def extend(requests, sampling):
            sampled = backend.extend(requests, sampling)
            call = toolbox.write_turn("Add them.\n", gold)
            call.entropies = [0.0] * len(call.ids)
            return [own if request.spent else call for request, own in zip(requests, sampled, strict=True)]

        with super()._backend() as backend:
            yield SimpleNamespace(extend=extend)


def variety(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def train(family, folder, **settings):
    """Returns the trainer, its rollouts' records and how its weights moved."""
    tokenizer, ranks, records = tokenizer_of(family), join_ranks().num_processes, []
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if family == "moe" else {}
    model = causal_model(FAMILIES[family][0], len(tokenizer), eos_token_id=tokenizer.eos_token_id, **experts)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    args = config(folder, max_steps=1, max_completion_length=110, gradient_accumulation_steps=2 // ranks, **settings)
    args.chat_template_kwargs, args.ddp_broadcast_buffers = {"enable_thinking": False}, False
    rows = [{"question": question, "answer": "3"} for question in ("1 + 2?", "What is 2 + 1?")]
    options = {"tools": [rlprm.calculator], "tree": rlprm.TreeSettings(chains=2), "processing_class": tokenizer}
    options["tool_settings"] = rlprm.ToolSettings(max_turns=1)
    trainer = Trainer(model, [variety, ByLetter()], args, rows, steps=rlprm.StepSettings(max_tokens=8), **options)
    add = trainer.rollout_log.add
    trainer.rollout_log.add = lambda batch, own, seconds: records.extend(own) or add(batch, own, seconds)
    trainer.train()
    return trainer, records, torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - start


def check(folder, names):
    """For launch/gpu_check.sh: on a GPU, in bf16, if there is one."""
    on_gpu = torch.cuda.is_available()
    for name in names:
        *_, moved = train(name, Path(folder, name), use_cpu=not on_gpu, bf16=on_gpu)
        assert moved.isfinite().all() and moved.norm() > 1e-3, name


if __name__ == "__main__":
    for name in sys.argv[2:]:
        *_, moved = train(name, Path(sys.argv[1], name))
        if join_ranks().is_main_process:
            torch.save(moved, Path(sys.argv[1], f"{name}.pt"))
