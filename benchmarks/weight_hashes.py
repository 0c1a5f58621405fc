"""Hashes the weights after two updates of each bundled CPU recipe, to show that a refactoring changes no training.

    python benchmarks/weight_hashes.py DATA OUT [RECIPE ...] > before.txt

DATA is the folder of public datasets that the tests read. Run it on both commits, on one machine, and compare.
"""

import hashlib
import json
import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from safetensors.torch import load_file

from rlprm.cli import main

SHORT = "--data.validation null --data.eval null --trainer.bf16 false --trainer.report_to none"
RL = "--trainer.max_steps 2 --trainer.gradient_accumulation_steps 1"
WARM = f"{RL} --warm_start.examples 12 --warm_start.epochs 2"
PRM = "--rewards.grounded_prm.prm.training.traces 64"
REPORTS = f"{WARM} --trainer.per_device_train_batch_size 16"
RECIPES = {
    "fin_grpo": f"{WARM} {PRM}",
    "fin_ppo": f"{WARM} {PRM}",
    "fin_tree_grpo": WARM,
    "fin_tool_grpo": WARM,
    "fin_srl": WARM,
    "fin_srl_grpo": f"{WARM} --rewards.expert_step.options.rounds 1",
    "fin_rlag": "--data.train.size 4 --rlag.passes 1",
    "med_grpo": f"{WARM} {PRM}",
    "report_grpo": f"{REPORTS} --data.train DATA/tatqa/tatqa_dataset_dev.json --data.where.answer_type arithmetic",
    "tatqa_grpo": f"{REPORTS} --data.train DATA/tatqa/tatqa_dataset_dev.json",
    "finqa_grpo": f"{REPORTS} --data.train DATA/finqa/dev.json",
    "finqa_tool_grpo": f"{REPORTS} --data.train DATA/finqa/dev.json",
    "multihop_search_grpo": f"{RL} --warm_start.examples 4 --data.train DATA/musique/train_sample.json",
    "medqa_grpo": f"{RL} --data.train DATA/medqa/dev_5options.jsonl "
    "--rewards.grounded_prm.prm.knowledge DATA/medquad/niddk.jsonl "  # its own labels would take a quarter of an hour
    "--rewards.grounded_prm.prm.labels DATA/processbench/gsm8k.json --rewards.grounded_prm.prm.training.max_tokens 128",
}


def digest(folder):
    found = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        for name, weight in sorted(load_file(file).items()):
            found.update(name.encode() + weight.float().numpy().tobytes())
    return found.hexdigest()[:16]


def credited_rollouts(run):
    """A run that learnt from nothing would keep its hash through any change."""
    rows = map(json.loads, (run / "rollouts.jsonl").read_text().splitlines())
    return sum(any(step["advantage"] for step in row["steps"]) for row in rows)


if __name__ == "__main__":
    data, out, *names = sys.argv[1:]
    os.environ["RLPRM_CACHE"] = f"{out}/cache"
    for name in names or RECIPES:
        run = Path(out, name)
        flags = [flag.replace("DATA", data) for flag in f"{SHORT} {RECIPES[name]}".split()]
        if not (run / "final").exists():
            with redirect_stdout(sys.stderr), suppress(SystemExit):
                main(["train", name, *flags, "--output_dir", str(run)])
        if (run / "final").exists():
            credited = credited_rollouts(run) if (run / "rollouts.jsonl").exists() else "-"
            print(name, digest(run / "final"), credited, flush=True)
        else:
            print(name, "failed", flush=True)
