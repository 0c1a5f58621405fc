"""What the benchmarks on toy models share: a small transformer from scratch, settings for a CPU, and resumable runs."""

import json
import re
from multiprocessing import get_context

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, set_seed

from rlprm.trainers.callbacks.stopping import NOMINAL_UPDATES

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
QUIET = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": [], "disable_tqdm": True}
QUIET |= {"save_strategy": "no", "logging_strategy": "no", "lr_scheduler_type": "linear", "max_steps": NOMINAL_UPDATES}
"""Arguments of a trainer whose run a budget ends."""


def phrase_tokenizer(phrases):
    """A token for each phrase."""
    words = ["<pad>", "<end>", *dict.fromkeys(phrases)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    longest_first = sorted(words[2:], key=len, reverse=True)
    core.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")


def untrained(words, shape=SHAPE):
    set_seed(0)
    config = LlamaConfig(
        vocab_size=len(words), eos_token_id=1, pad_token_id=0, bos_token_id=None, rope_theta=100.0, **shape
    )
    return AutoModelForCausalLM.from_config(config)


def pretrain(folder, words, draw_batch, updates, learning_rate, shape=SHAPE):
    """Saves a new model. `draw_batch()` gives token ids and their labels."""
    model = untrained(words, shape)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=updates, pct_start=0.1)
    for _ in range(updates):
        ids, labels = draw_batch()
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file and file.exists() else []


def recorded(train, runs, file, workers):
    """A row for each run, to which `train` adds its results. Runs that the file has already are not repeated."""
    known = read_rows(file)
    left = [run for run in runs if not any(run.items() <= row.items() for row in known)]
    with get_context("fork").Pool(workers) as pool:
        for row in pool.imap_unordered(train, left):
            known.append(row)
            if file:
                with file.open("a") as lines:
                    print(json.dumps(row), file=lines)
    return [next(row for row in known if run.items() <= row.items()) for run in runs]
