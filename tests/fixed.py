"""Training on rollouts that are fixed in advance, so that trainers can be compared."""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from tiny import END, continuation
from transformers import TrainerCallback

import rlprm

GROUP, LIMIT = 4, 12
ROWS = [{"prompt": f"Question {'x' * n}", "flat": n == 1} for n in range(4)]


def completion(prompt_ids, sample):
    """Ragged, with shared beginnings, and cut off at the limit in the last sample of each group."""
    rng = random.Random(f"{list(prompt_ids)}/{sample}")
    if sample == GROUP - 1:
        return [rng.choice([40, 41, 198]) for _ in range(LIMIT)]
    return [rng.choice([40, 41, 198]) for _ in range(rng.randrange(1, LIMIT - 1))] + [END]


def share_of_forties(completion_ids, flat, **_):
    return [0.5 if same else ids.count(40) / len(ids) for ids, same in zip(completion_ids, flat, strict=True)]


def odd_length(completion_ids, flat, **_):
    return [None if same or len(ids) % 5 == 0 else len(ids) % 2 for ids, same in zip(completion_ids, flat, strict=True)]


class FixedTrainer(rlprm.GRPOTrainer):
    complete = staticmethod(completion)

    @contextmanager
    def _backend(self):
        def extend(requests, _):
            drawn = [self.complete(request.prefix, request.seed[-1]) for request in requests]
            return [continuation(ids) for ids in drawn]

        yield SimpleNamespace(extend=extend)


class Gradients(TrainerCallback):
    def __init__(self):
        self.updates = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.updates.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


def config(folder, kind=rlprm.GRPOConfig, **settings):
    defaults = {
        "num_generations": GROUP,
        "per_device_train_batch_size": GROUP,
        "gradient_accumulation_steps": 2,
        "max_completion_length": LIMIT,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0.0,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | settings)


def train(trainer):
    """The gradient and the loss of each update."""
    gradients = Gradients()
    trainer.add_callback(gradients)
    trainer.train()
    assert all(update.norm() > 1e-3 for update in gradients.updates)
    return gradients.updates, [row["loss"] for row in trainer.state.log_history if "loss" in row]
