"""Does credit for each turn pay? It trains toy policies in the bundled ledger environment, of 16 turns, to see.

The policy learns from episodes in which a third of the entries are more often posted wrongly than rightly. Every arm
gets the same sampled tokens, and the learning rate that did best on other seeds and other episodes.
"""

import argparse
import os
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean

import torch
import transformers
from more_itertools import map_reduce
from scipy.stats import ttest_rel
from toys import QUIET, SHAPE, phrase_tokenizer, pretrain, recorded

import rlprm
from rlprm.runs.storage import cached
from rlprm.tasks.ledger import ACCOUNTS, CLOSED, ENTRIES, TASK, Ledger
from rlprm.trainers.callbacks.stopping import Budget, SpendBudget

TURNS, EPISODES, BATCH, HELD_OUT = 16, 960, 32, 200
TOKENS = 3 * TURNS + 1
"""That the policy writes in a whole episode."""
RATES = (5e-4, 1e-3, 2e-3)  # at 4e-3, both arms collapse
TUNING_SEEDS = (100, 101, 102)
MISTAKE_RATE, PRETRAINING = 0.6, {"updates": 400, "learning_rate": 4e-3}

_world = Random(0)
MISTAKES = {
    entry: _world.choice([account for account in ENTRIES if account != ACCOUNTS[entry]])
    for entry in _world.sample(list(ACCOUNTS), len(ACCOUNTS) // 3)
}


def share_right(environments, **_):
    return [sum(each.right) / TURNS for each in environments]


ARMS = {
    "outcome": lambda: [rlprm.EnvironmentReward()],
    "turns": lambda: [rlprm.EnvironmentReward(), rlprm.TurnReward()],
    "summed": lambda: [rlprm.EnvironmentReward(), share_right],  # the same information, without its place
}


def tokenizer():
    return phrase_tokenizer([TASK, CLOSED, "<post>", "</post>", "<result>", "</result>", *ENTRIES, *ACCOUNTS])


def demonstration(rng):
    ledger = Ledger(TURNS)
    text = ledger.reset(rng.random())
    for entry in ledger.entries:
        account = MISTAKES[entry] if entry in MISTAKES and rng.random() < MISTAKE_RATE else ACCOUNTS[entry]
        text += f"<post>{account}</post><result>{ledger.post(account)}</result>"
    return f"{text}<end>"


def policy():
    words, rng = tokenizer(), Random("pretraining")

    def draw_batch():
        ids = words([demonstration(rng) for _ in range(192 // TURNS)], return_tensors="pt").input_ids
        return ids, ids.masked_fill(ids >= words.convert_tokens_to_ids(next(iter(ACCOUNTS))), -100)

    inputs = [TURNS, MISTAKES, MISTAKE_RATE, PRETRAINING, SHAPE]
    return str(cached("toy-bookkeeper", inputs, lambda folder: pretrain(folder, words, draw_batch, **PRETRAINING)))


def rows(split, count):
    return [{"prompt": "", "seed": f"{split} {number}"} for number in range(count)]


def train(run):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": HELD_OUT}
        sizes |= {"num_generations": 8, "max_completion_length": TOKENS + 3 * TURNS + 1}
        args = rlprm.GRPOConfig(folder, learning_rate=run["learning_rate"], seed=run["seed"], **sizes | QUIET)
        options = {
            "environment_factory": partial(Ledger, TURNS),
            "processing_class": tokenizer(),
            "stop_when_stalled": False,
        }
        episodes = rows(f"train {run['seed']}", EPISODES // 2), rows(run["split"], HELD_OUT)
        trainer = rlprm.GRPOTrainer(policy(), ARMS[run["arm"]](), args, *episodes, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(SpendBudget(Budget(tokens=EPISODES * TOKENS), trainer.rollout_log, validates=False))
        before = trainer.evaluate()["eval_accuracy"] if run["split"] == "test" and run["arm"] == "outcome" else None
        trainer.train()
        cost = {"updates": trainer.state.global_step, "tokens": trainer.rollout_log.token_counts["sampled_tokens"]}
        return run | {"before": before, "solved": trainer.evaluate()["eval_accuracy"]} | cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=[*ARMS][1:], default=[*ARMS][1:])
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0")
    parser.add_argument("--results", type=Path, help="a JSON Lines file that records runs, and lets them resume")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options, keys = parser.parse_args(), ("arm", "learning_rate", "seed", "split")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a fork cannot use its parent's threads
    _, arms = (policy(), rlprm.GRPOTrainer), ["outcome", *options.arms]
    carry_out = partial(recorded, train, file=options.results, workers=options.workers)

    trials = [dict(zip(keys, run, strict=True)) for run in product(arms, RATES, TUNING_SEEDS, ["validation"])]
    means = map_reduce(carry_out(trials), lambda r: (r["arm"], r["learning_rate"]), lambda r: r["solved"], fmean)
    best = {arm: max(RATES, key=lambda rate: means[arm, rate]) for arm in arms}
    runs = [dict(zip(keys, (a, best[a], s, "test"), strict=True)) for a in arms for s in range(options.seeds)]
    solved_by = map_reduce(carry_out(runs), lambda row: row["arm"], lambda row: 100 * row["solved"])
    for arm, own in solved_by.items():
        line = f"{arm:8} rate {best[arm]:<8} solved {fmean(own):5.1f}"
        if own != solved_by["outcome"]:
            low, high = ttest_rel(own, solved_by["outcome"]).confidence_interval()
            line += f"  {fmean(own) - fmean(solved_by['outcome']):+.1f} ({low:+.1f} to {high:+.1f})"
        print(line)


if __name__ == "__main__":
    main()
