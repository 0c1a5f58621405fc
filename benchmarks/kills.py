"""Kills a tiny run with SIGKILL at random moments, and checks that each resume ends with the same weights.

The run is PPO with SPRM and a reference adapter. It saves after every update, so many kills fall in a save.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
from launching import log, weights
from tiny import save_policy

import rlprm.pipeline.train.rl  # noqa: F401  (imported before forking, so that each start takes no time)
from rlprm.cli import main as command

REWARD = "def variety(completion_ids, **_):\n    return [len(set(ids)) / 10 for ids in completion_ids]\n"
TRAINER = {"preset": "ppo", "num_iterations": 1, "gradient_accumulation_steps": 1, "learning_rate": 0.01}
TRAINER |= {"max_steps": 12, "save_steps": 1, "eval_steps": 4, "max_completion_length": 12, "report_to": "none"}
TRAINER |= {"lr_scheduler_type": "linear", "bf16": False}


def write_recipe(folder):
    os.environ["RLPRM_CACHE"] = str(folder / "cache")
    (folder / "variety.py").write_text(REWARD)
    data = {split: {"source": "finance", "size": 4} for split in ("train", "validation", "eval")}
    fields = {"model": save_policy(folder / "model"), "data": data, "trainer": TRAINER}
    (folder / "tiny.yaml").write_text(json.dumps(fields | {"rewards": ["variety.py:variety", "sprm"]}))
    return folder / "tiny.yaml"


def start(recipe, output, *flags):
    def train():
        sys.stdout = sys.stderr = output.with_suffix(".log").open("a")
        command(["train", str(recipe), "--output_dir", str(output), *flags])

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    while process.is_alive() and not any(output.glob("checkpoint-*")):
        time.sleep(0.002)
    return process


def finish(process, output):
    process.join()
    assert process.exitcode == 0, output.with_suffix(".log").read_text()[-3000:]
    updates = [row["update"] for row in log(output, "metrics")]
    return [weights(output / name) for name in ("final", "best")], [
        updates,
        log(output, "rollouts"),
        log(output, "predictions"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    rng, in_a_save, kills = random.Random(options.seed), 0, 0
    with TemporaryDirectory() as scratch:
        recipe = write_recipe(folder := Path(scratch))
        process, began = start(recipe, folder / "whole"), time.perf_counter()
        expected_weights, expected_logs = finish(process, folder / "whole")
        length = time.perf_counter() - began
        for attempt in itertools.count():
            process = start(recipe, output := folder / str(attempt))
            time.sleep(moment := rng.uniform(0, length))
            process.kill()
            process.join()
            if process.exitcode == 0:
                continue
            last = max(int(path.name.partition("-")[2]) for path in output.glob("checkpoint-*"))
            in_a_save += (saving := any(output.glob(".*.partial")))
            found_weights, found_logs = finish(start(recipe, output, "--resume"), output)
            torch.testing.assert_close(found_weights, expected_weights, atol=0, rtol=0)
            assert found_logs == expected_logs
            print(f"Killed {moment:.2f} s in{', in a save' * saving}; resumed from {last}: the same.")
            if (kills := kills + 1) == options.kills:
                break
    print(f"All {kills} resumes ended with the same weights and logs. {in_a_save} of the kills fell in a save.")


if __name__ == "__main__":
    main()
