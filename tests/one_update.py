"""Takes one unclipped SGD update for each named case, alone or under a launcher, on rollouts that are fixed.

A case is words joined by "+": grpo, ppo or prm, then any of the features that `reinforce` names.
Usage: one_update.py MODELS OUTPUT CASE...
"""

import random
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from fixed import config
from peft import LoraConfig, get_peft_model
from tiny import byte_tokenizer, causal_model
from transformers import AutoModelForCausalLM
from vllm_stand_in import Engine, as_vllm

import rlprm
from rlprm.rollout.backend import Continuation
from rlprm.runs.ranks import join_ranks
from rlprm.trainers.supervised import fit
from rlprm.trainers.supervised.prm import ClassifierTraining, fit_prm, untrained_prm

RATE = 100.0  # so large that rounding the weights hides nothing of the gradient
TOKENIZER = byte_tokenizer()
# The first rank's problems are short, and one is flat. The second's are long, and take three rounds of tools.
ROWS = [{"question": question, "answer": "1"} for question in ("flat", "a", "b" * 40, "c" * 90)]


def script(prompt, seed):
    question, written = prompt.rpartition("user\n")[2].partition("<|")[0], prompt.rpartition("assistant\n")[2]
    rng, is_long = random.Random(f"{question}/{written}/{seed}"), len(question) > 9
    if question == "flat":
        return "Answer: 1<|end|>"
    lines = "".join(
        f"{'xyz'[rng.randrange(3)] * rng.randrange(3, 9)}\n" for _ in range(rng.randint(1, 1 + 2 * is_long))
    )
    if is_long and "<calculator>" in prompt and written.count("</result>") < 3:
        return f"{lines[:5]}<calculator>{rng.randrange(9)}+1</calculator>"
    return f"{lines}Answer: {rng.randrange(2)}<|end|>"


def extend(requests, sampling):
    texts = (script(TOKENIZER.decode(request.prefix), request.seed) for request in requests)
    return [Continuation(ids, finish=sampling.finish_after(ids)) for ids in map(TOKENIZER.encode, texts)]


class ByLetter(rlprm.StepReward):
    def score(self, groups):
        return [[0.2 if "x" in step else 0.9 for step in r.step_texts] for group in groups for r in group.rollouts]


def save_models(folder):
    """A reference, and a policy that has moved away from it."""
    model = causal_model()
    for name in ("reference", "policy"):
        model.save_pretrained(folder / name)
        TOKENIZER.save_pretrained(folder / name)
        for weight in model.parameters():
            weight.data += 0.02 * torch.randn_like(weight)


def reinforce(models, output, case, ranks):
    base = rlprm.PPOTrainer if "ppo" in case else rlprm.GRPOTrainer

    class Trainer(base):
        @contextmanager
        def _backend(self):
            with super()._backend() as own:
                yield own if "vllm" in case else SimpleNamespace(extend=extend)

        def _micro_batches(self, rows):
            batches = super()._micro_batches(rows)
            for batch in batches if "planted" in case else ():  # each rank's share of the tokens, and not their sum
                batch["num_items_in_batch"] = batch["num_items_in_batch"] / ranks
            return batches

    with ExitStack() as services:
        settings = {"learning_rate": RATE, "max_steps": 1, "max_completion_length": 200, "ddp_broadcast_buffers": False}
        settings |= {"gradient_accumulation_steps": 4 // ranks, "ddp_find_unused_parameters": False}
        settings |= {"per_device_eval_batch_size": 1}
        settings |= {"beta": 0.1 * ("reference" in case), "activation_checkpointing": "checkpointing" in case}
        settings |= {"critic_model": str(models / "reference")} if "critic" in case else {}
        rows = ROWS
        if "idle" in case:  # only the second rank has signal, and then comes an update that momentum must not move
            rows = [ROWS[0]] * 2 + ROWS[2:] + [ROWS[0]] * 4
            settings |= {"max_steps": 2, "optim_args": "momentum=0.9"}
        if "vllm" in case:
            draws = defaultdict(count)
            engine = Engine(lambda prompt: script(prompt, next(draws[prompt])))
            settings |= services.enter_context(as_vllm(engine, "colocate" if "colocated" in case else "server"))
        args = config(output, base.config_class, **settings)
        model = AutoModelForCausalLM.from_pretrained(models / "policy")
        model.config._name_or_path = str(models / "reference")
        if "lora" in case:
            model = get_peft_model(model, LoraConfig(target_modules="all-linear", r=4))
        rewards = [rlprm.OutcomeReward(credit="treerl" if "trees" in case else None), ByLetter()]
        rewards += [rlprm.SprmReward(dropout=0, learning_rate=RATE, backbone_share=0.5, balance=False)] * (
            "sprm" in case
        )
        options = {"tools": [rlprm.calculator] * ("tools" in case), "processing_class": TOKENIZER}
        trainer = Trainer(
            model, rewards, args, rows, tree=rlprm.TreeSettings(chains=2) if "trees" in case else None, **options
        )
        start = randomise_new_weights(trainer)
        trainer.train()
        trainer.save_model(str(output))
        answers = trainer.answer(trainer.problems[:3])  # two batches on one rank, and one on the other
        assert [answer["question"] for answer in answers] == [row["question"] for row in rows[:3]]
    if trainer.args.should_save:
        torch.save(start, output / "start.pt")


def randomise_new_weights(trainer):
    """Adapters and heads start at or near zero, which would hide gradients. Returns them by their names when saved."""
    generator, start = torch.Generator().manual_seed(0), {}
    for name, weight in trainer.model.named_parameters():
        is_new = "lora_" in name or name.startswith(("critic.head", "sprm."))
        if is_new and weight.requires_grad:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
            start[name.replace(".default.", ".")] = weight.data.clone()
    return start


def supervise(models, output, case, ranks):
    words = [("xx", "yyy"), ("x",), ("zzzz", "y", "xy"), ("yz",)]
    traces = [
        rlprm.LabelledTrace(rlprm.Trace(rlprm.Query("q"), steps), tuple("x" in s for s in steps), (None,) * len(steps))
        for steps in words
    ]
    lora = {"r": 4} if "lora" in case else None
    arguments = fit.TrainingArguments
    plain = {"optim": "sgd", "max_grad_norm": 0.0, "warmup_steps": 0}
    settings = ClassifierTraining(
        backbone=str(models / "policy"), lora=lora, batch_size=4 // ranks, learning_rate=RATE, bf16=False
    )
    with patch.object(fit, "TrainingArguments", lambda **given: arguments(**given | plain)):
        prm = untrained_prm([], settings)
        start = {name: weight.clone() for name, weight in prm.model.state_dict().items()}
        fit_prm(prm, traces, settings)
    if join_ranks().is_main_process:
        prm.save(output)
        torch.save(start, output / "start.pt")


def take_updates(models, output, cases):
    ranks = join_ranks().num_processes
    for case in cases:
        words = case.split("+")
        (supervise if words[0] == "prm" else reinforce)(models, output / case, words, ranks)


if __name__ == "__main__":
    take_updates(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
