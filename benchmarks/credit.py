"""Which step signal pays, by the length of the problems and the quality of the scorer? It trains toy policies to see.

    python benchmarks/credit.py --steps 8 --error 0.1 --seeds 12-23 --json

Every arm gets the same number of sampled tokens, and the learning rate and weight that did best in `--tune`, which uses
other seeds and other problems. docs/results.md has the map that this makes, and credit_tasks.py has the tasks.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
import transformers
from credit_rules import ImplicitPRM, gigpo, papo, positive, prof
from credit_tasks import Scorer, Task, tokenizer
from more_itertools import map_reduce
from scipy.stats import ttest_rel
from toys import QUIET, read_rows, recorded

import rlprm
from rlprm.trainers.callbacks.stopping import Budget, SpendBudget

TUNING = Path(__file__).parent / "results" / "credit_tuning.jsonl"
ROLLOUTS, BATCH, HELD_OUT = 960, 32, 300
"""The budget is the tokens of this many whole solutions: 30 updates of 4 groups of 8."""
RATES = (1e-3, 7e-4, 1.4e-3, 5e-4)
STEPS = rlprm.StepSettings(min_tokens=2)


@dataclass(frozen=True)
class Arm:
    prm: dict | None = None
    """Keywords of its `ProcessReward`, if it has one."""
    outcome_rule: object = None
    then: object = None
    """A rule that follows GRPO's, on a second copy of the outcome reward."""
    is_implicit: bool = False
    """Whether it has PRIME's PRM, which needs no scorer."""
    tree: rlprm.TreeSettings | None = None
    weights: tuple = (1,)
    arguments: dict = field(default_factory=dict)
    trainer: str = "GRPOTrainer"
    is_tuned: bool = True
    """If not, it takes `outcome`'s learning rate, as when a user adds a PRM of unknown quality to a tuned run."""

    @property
    def trials(self):
        """Four for every arm that is tuned: learning rates, and weights if it has any to choose."""
        return list(product(RATES[: len(RATES) // len(self.weights)], self.weights)) * self.is_tuned

    def rewards(self, scorer):
        first = rlprm.OutcomeReward(credit=self.outcome_rule)
        if self.is_implicit:
            return [first, ImplicitPRM()]
        if self.prm is not None:
            return [first, rlprm.ProcessReward(scorer, **self.prm)]
        return [first, rlprm.OutcomeReward(credit=self.then)] if self.then else [first]


SEARCH = rlprm.TreeSettings(choose="untried", until_solved=True)
ARMS = {
    "outcome": Arm(),
    "default": Arm(prm={}, is_tuned=False),
    "structural": Arm(tree=SEARCH),
    "ppo": Arm(trainer="PPOTrainer"),
    "groups_of_4": Arm(arguments={"num_generations": 4, "per_device_train_batch_size": 12}),
    "positive": Arm(then=positive),
    "gigpo": Arm(then=gigpo, weights=(1, 3)),
    "prime": Arm(is_implicit=True, weights=(1, 3)),
    "treerl": Arm(outcome_rule="treerl", tree=rlprm.TreeSettings(choose="entropy")),
    "survivor": Arm(prm={"credit": "survivor"}, weights=(3, 9)),
    "always_trusted": Arm(prm={"credit": {"rule": "blame", "adaptive": False}}, is_tuned=False),
    "papo": Arm(prm={"credit": papo}, weights=(0.3, 1)),
    "prof": Arm(prm={"credit": prof}),
}
MAIN_ARMS = ["outcome", "default", "structural", "ppo"]


def train(run):
    """Adds the greedy accuracy after training to the description of a run."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    task, arm, seed = Task(run["task"], run["steps"]), ARMS[run["arm"]], run["seed"]
    rewards, kind = arm.rewards(Scorer(task, run["error"], seed)), getattr(rlprm, arm.trainer)
    with tempfile.TemporaryDirectory() as folder:
        args = kind.config_class(
            folder,
            **{"num_generations": 8, "per_device_train_batch_size": BATCH} | arm.arguments,
            learning_rate=run["learning_rate"],
            reward_weights=[1, run["weight"]][: len(rewards)],
            seed=seed,
            max_completion_length=task.tokens + 1,
            per_device_eval_batch_size=HELD_OUT,
            **QUIET,
        )
        problems = task.problems(f"train {seed}", ROLLOUTS // 2)
        options = {"processing_class": tokenizer(), "steps": STEPS, "tree": arm.tree, "stop_when_stalled": False}
        trainer = kind(task.policy(), rewards, args, problems, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(SpendBudget(Budget(tokens=ROLLOUTS * task.tokens), trainer.rollout_log, validates=False))
        trainer.train()
    answers = trainer.answer(task.problems(run["split"], HELD_OUT))
    cost = {"updates": trainer.state.global_step, "tokens": trainer.rollout_log.token_counts["sampled_tokens"]}
    return run | {"accuracy": round(fmean(each["correct"] for each in answers), 4)} | cost


def tuned(task, arm):
    """The best trial for this task; or, if it was not tuned, for the nearest that was."""
    rows = [row for row in read_rows(TUNING) if row["arm"] == arm]
    if not rows:
        raise SystemExit(f"'{arm}' is not tuned. Run: credit.py --tune --arms {arm} --seeds 100-105 --results {TUNING}")
    cells = map_reduce(rows, lambda row: (row["task"], row["steps"]))
    nearest = min(cells, key=lambda cell: (cell[0] != task.kind, abs(cell[1] - task.steps)))
    means = map_reduce(cells[nearest], lambda r: (r["learning_rate"], r["weight"]), lambda r: r["accuracy"], fmean)
    if means.keys() != set(ARMS[arm].trials):
        raise SystemExit(f"The tuning of '{arm}' on {nearest} is unfinished. Run it again.")
    return max(means, key=means.get)


def planned(options):
    task, (first, _, last) = Task(options.task, options.steps), options.seeds.partition("-")
    for name in options.arms:
        arm = ARMS[name]
        trials = arm.trials if options.tune else [tuned(task, name if arm.is_tuned else "outcome")]
        errors = [None] if arm.prm is None else options.error
        for (rate, weight), error, seed in product(trials, errors, range(int(first), int(last or first) + 1)):
            run = {"task": task.kind, "steps": task.steps, "arm": name, "error": error, "learning_rate": rate}
            yield run | {"weight": weight, "split": "validation" if options.tune else "test", "seed": seed}


def summaries(rows):
    """One for each arm and setting, with its gain over `outcome` on the same seeds and a 95% interval."""
    by_setting = defaultdict(list)
    for row in rows:
        by_setting[row["arm"], row["error"], row["learning_rate"], row["weight"]].append(row)
    baselines = [own for (arm, *_), own in by_setting.items() if arm == "outcome"]
    for own in by_setting.values():
        own.sort(key=lambda row: row["seed"])
        accuracy = [row["accuracy"] for row in own]
        found = {key: own[0][key] for key in ("task", "steps", "arm", "error", "learning_rate", "weight")}
        found |= {"seeds": [row["seed"] for row in own], "accuracy": accuracy}
        found["updates"] = round(fmean(row["updates"] for row in own))
        if len(baselines) == 1 and len(own) > 1:
            before = [next(base["accuracy"] for base in baselines[0] if base["seed"] == row["seed"]) for row in own]
            interval = ttest_rel(accuracy, before).confidence_interval() if accuracy != before else (0.0, 0.0)
            found |= {"gain": fmean(accuracy) - fmean(before), "interval": list(interval)}
        yield found


def describe(found):
    error = "" if found["error"] is None else f"{found['error']:.0%} errors"
    text = f"{found['arm']:18} {error:11} rate {found['learning_rate']:<7} weight {found['weight']:<4}"
    text += f" {found['updates']:3} updates {fmean(found['accuracy']):6.1%}"
    if "gain" in found:
        text += "  {:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * each for each in (found["gain"], *found["interval"])))
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=["chain", "repair"], default="chain")
    parser.add_argument("--steps", type=int, default=8, choices=range(2, 17, 2))
    parser.add_argument(
        "--error", type=float, nargs="+", default=[0.1], help="the share of steps that the scorer misjudges"
    )
    parser.add_argument("--seeds", default="12-23", help="first-last")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=MAIN_ARMS)
    parser.add_argument("--tune", action="store_true", help="try each arm's trials on validation problems")
    parser.add_argument("--results", type=Path, help="a JSON Lines file that records runs, and lets them resume")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    _ = rlprm.PPOTrainer  # imported once, for all the workers
    for found in summaries(recorded(train, list(planned(options)), options.results, options.workers)):
        print(json.dumps(found) if options.json else describe(found))
