"""Has each released commit write its files with its own code, and packs them. Copies the last one's examples too.

Usage, in a clone with git's history: python tests/released/write_files.py

The files are a user's project: data, recipes and tiny models, what the commands made of them, and the cache.
`expected/` holds what each release itself read from them, or went on to make of them.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from project import ARCHIVE, FILE_TIME, FOLDER, LABELLING, MANUAL, popen_in_process, traces

PROJECT = {
    "facts.jsonl": """
{"id": "sum", "text": "A sum adds two numbers."}
{"id": "net_debt", "text": "Net debt is debt less cash."}
""",
    "mine.py": """
from pathlib import Path

def variety(completion_ids, trainer_state=None, **_):
    if Path("STOP").exists() and trainer_state.global_step == 2:
        Path(Path("STOP").read_text(), "STOP").touch()
    return [len(set(ids)) / 10 for ids in completion_ids]
""",
    "base.yaml": """
model: policy
system_prompt: null
lora: {r: 2, target_modules: [q_proj, v_proj]}
data:
  train: questions.jsonl
  validation: questions.jsonl
  eval: questions.jsonl
rewards: [outcome, "mine.py:variety"]
trainer: {max_steps: 4, num_generations: 8, per_device_train_batch_size: 8, gradient_accumulation_steps: 2,
          max_completion_length: 32, learning_rate: 0.001, bf16: false, report_to: none}
""",
    "warm.yaml": """
extends: base.yaml
warm_start: {examples: 2, epochs: 1}
""",
    "trained_prm.yaml": """
extends: warm.yaml
rewards:
  - outcome
  - {name: prm, prm: {knowledge: facts.jsonl, training: {backbone: encoder, traces: 16}}}
trainer: {max_steps: 2, eval_steps: 1, learning_rate: 0.004}
""",
    "grpo_run.yaml": """
extends: warm.yaml
rewards:
  - outcome
  - mine.py:variety
  - {preset: sprm, weight: 1, options: {learning_rate: 0.01}}
  - name: refreshed
    prm: {path: prm-2, placement: {precision: float32}, upkeep: {mode: refresh, every: 2, learning_rate: 0.01}}
  - name: recalibrated
    prm: {path: prm-1, placement: {precision: float32}, upkeep: {mode: recalibrate, every: 2}}
""",
    "ppo_run.yaml": """
extends: base.yaml
trainer: {preset: ppo, num_iterations: 1, critic_learning_rate: 0.01}
""",
    "trees_run.yaml": """
extends: base.yaml
tools: {use: [calculator]}
tree: {chains: 2}
rewards: [tree_siblings, useful_calls, "mine.py:variety"]
trainer: {max_steps: 2}
""",
    "search.yaml": """
extends: base.yaml
data: {eval: [{source: questions.jsonl, size: 4}, {source: finance, size: 1}]}
search:
  n: 4
  methods: [greedy, majority, best_of_n, beam]
  scorer: {path: prm-2, knowledge: facts.jsonl, placement: {precision: float32}}
""",
    "search_cached.yaml": """
extends: trained_prm.yaml
data: {eval: {source: questions.jsonl, size: 4}}
search:
  n: 4
  methods: [greedy, best_of_n]
  scorer: {knowledge: facts.jsonl, training: {backbone: encoder, traces: 16}, placement: {precision: float32}}
""",
    "audit.yaml": """
extends: base.yaml
rewards: [outcome, {name: prm, prm: {path: prm-2}, credit: process_grpo}]
audit: {problems: 4, completions: 2, probes: 2}
""",
    "study.yaml": """
extends: base.yaml
data: {eval: [{source: questions.jsonl}, {source: finance, size: 2}]}
budget: {updates: 4, validations: 2}
trainer: {gradient_accumulation_steps: 1, num_generations: 4, per_device_train_batch_size: 4}
ablation:
  seeds: [0, 1]
  primary: [prm, outcome]
  tuning: {share: 0.25, grid: {trainer.learning_rate: [0.004]}}
  arms:
    outcome: {rewards: [outcome]}
    prm: {rewards: [outcome, {name: prm, prm: {path: prm-1}, credit: process_grpo, weight: 3}]}
    variety: {seeds: [0]}
""",
}


def rlprm(command, stop=None):
    """`stop` is the folder of a run that is to stop after its third update."""
    from rlprm.cli import main

    if stop:
        Path("STOP").write_text(stop)
    try:
        main(command.split())
    except SystemExit as end:
        assert not end.code, command
    Path("STOP").unlink(missing_ok=True)


def make_project():
    """The policy learns to write a sum and guess its answer, so that outcomes differ."""
    import torch
    from tiny import byte_tokenizer, causal_model, save_encoder

    for name, text in PROJECT.items():
        Path(name).write_text(text.lstrip())
    pairs = [(0, 1), (1, 1), (1, 0), (2, 0), (3, -2), (0, 2), (3, -1), (2, -1)]
    rows = [
        {"question": f"What is {a} + {b}?", "answer": str(a + b), "steps": [f"{a} + {b} = {a + b}"]} for a, b in pairs
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    save_encoder("encoder")

    model, tokenizer, rng = causal_model(), byte_tokenizer(), random.Random(0)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        chats = [
            [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": f"Sum = {guess}\nAnswer: {guess}"},
            ]
            for row in rows
            for guess in [rng.choice("12")]
        ]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained("policy")
    tokenizer.save_pretrained("policy")


def record_scores(name, scorer):
    verdicts = [
        {"scores": verdict.scores, "evidence": [[each.text for each in step] for step in verdict.evidence]}
        for verdict in scorer.score(traces())
    ]
    Path(f"expected/{name}.json").write_text(json.dumps(verdicts))


def record_report(folder):
    rlprm(f"report {folder} --out expected/{folder}")
    for file in Path("expected", folder).iterdir():
        if file.suffix != ".csv":
            file.unlink()


def unfinished_study(folder):
    """Two arms have finished, and the third's run has stopped at a checkpoint."""
    with patch("subprocess.Popen", popen_in_process([])):
        rlprm(f"ablate study.yaml --output_dir {folder}", stop=f"{folder}/runs/variety-seed0")
    record_report(folder)


def set_times():
    """To what the archive gives them, before they are stamped on labels or a search."""
    for path in FOLDER.rglob("*"):
        os.utime(path, (FILE_TIME, FILE_TIME))


def write_e38c6e5():
    from rlprm import GroundedPRM

    make_project()
    set_times()
    rlprm("train trained_prm.yaml --output_dir first-run")
    shutil.copytree(json.loads(Path("first-run/summary.json").read_text())["prms"]["prm"], "prm-1")
    with patch("rlprm.scorers.classifier.bf16_is_fast", lambda: False):
        record_scores("prm-1", GroundedPRM.load("prm-1"))


def write_ae5e4d2():
    unfinished_study("study-1")


def write_54c754b():
    from rlprm import load_scorer, read_labels

    rlprm("train trained_prm.yaml --output_dir run")
    rlprm("report run --diversity --prompts 3 --embedder encoder")
    shutil.rmtree("run/report")
    record_report("run")
    rlprm("train trees_run.yaml --output_dir trees")

    set_times()
    for name, arguments in LABELLING.items():
        rlprm(f"prm label {arguments} --out {name}.jsonl")
        found = [[item.trace.steps, item.labels, item.outcome] for item in read_labels(f"{name}.jsonl")]
        Path(f"expected/{name}.json").write_text(json.dumps(found))
    rlprm("prm train planted.jsonl --out prm-2 --backbone encoder --knowledge facts.jsonl --learning_rate 0.01")
    rlprm("prm eval planted.jsonl --prm prm-2 --calibrate-on planted.jsonl")
    exact = {"placement": {"precision": "float32"}}
    record_scores("prm-2", load_scorer("prm-2", **exact))

    for name in ("grpo", "ppo"):
        rlprm(f"train {name}_run.yaml --output_dir {name}", stop=name)
        shutil.copytree(name, "whole")
        rlprm("train whole/recipe.yaml --resume")
        shutil.move("whole/final", f"expected/{name}")
        shutil.rmtree("whole")
    record_scores("sprm", load_scorer("expected/grpo", **exact))

    set_times()
    for name in ("search", "search_cached"):
        rlprm(f"search {name}.yaml --output_dir {name}")
    rlprm("audit audit.yaml --output_dir audit")
    shutil.rmtree("audit/report")
    record_report("audit")
    unfinished_study("study-2")

    kinds = {"agent": "--kind agent --backbone encoder", "causal": "--backbone policy --lora.r 2"}
    for name, flags in kinds.items():
        rlprm(f"prm train sampled.jsonl --out {name} --knowledge facts.jsonl {flags}")
        record_scores(name, load_scorer(name, **exact))


WRITERS = {"e38c6e5": write_e38c6e5, "ae5e4d2": write_ae5e4d2, "54c754b": write_54c754b}


@contextmanager
def unpacked(commit):
    with TemporaryDirectory() as code:
        tree = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x", "-C", code], input=tree, check=True)
        yield Path(code)


def copy_examples(commit):
    """Its recipes and presets, and the Python and YAML blocks of its manual."""
    with unpacked(commit) as code:
        patterns = ["recipes/*", "rewards/*", "trainers/*.yaml", "examples/*/*.yaml"]
        texts = {file.relative_to(code): file.read_text() for each in patterns for file in sorted(code.glob(each))}
        for page in [code / "README.md", *sorted(code.glob("docs/*.md"))]:
            blocks = re.findall(r"```(py|yaml)\w*\n(.*?)```", page.read_text(), re.S)
            texts |= {f"docs/{page.stem}-{n}.{kind}": block for n, (kind, block) in enumerate(blocks, 1)}
    MANUAL.write_text("".join(f"==> {name} <==\n{text}" for name, text in texts.items()))


def run_as(commit):
    """In a process that imports the commit's package, under its version."""
    with unpacked(commit) as code:
        Path(code, "rlprm-0.1.0.dist-info").mkdir()
        Path(code, "rlprm-0.1.0.dist-info/METADATA").write_text("Name: rlprm\nVersion: 0.1.0\n")
        variables = {"PYTHONPATH": f"{code}:{code}/tests", "RLPRM_CACHE": str(FOLDER / "cache")}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, Path(__file__).resolve(), commit]
        subprocess.run(command, cwd=FOLDER, env=os.environ | variables, check=True)


def packed(member):
    """Without locks, logs and reports, which no command reads."""
    if member.name.endswith((".lock", ".log", "/report")):
        return None
    return member.replace(mtime=FILE_TIME, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__" and sys.argv[1:]:
    WRITERS[sys.argv[1]]()
elif __name__ == "__main__":
    (FOLDER / "expected").mkdir(parents=True)
    for commit in WRITERS:
        run_as(commit)
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        archive.add(FOLDER, ".", filter=packed)
    shutil.rmtree(FOLDER)
    copy_examples("54c754b")
