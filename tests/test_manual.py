"""The tutorials' commands, as written but at tiny size; the reference; and the links between pages."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from tiny import save_guessing_policy

from rlprm.scorers.judge import LocalJudgeModel

ROOT = Path(__file__).parents[1]
POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALLER = {
    "examples: 24, epochs: 3": "examples: 2, epochs: 1",
    "max_steps: 12,": "max_steps: 2, bf16: false, report_to: none, gradient_accumulation_steps: 1,",
    "max_completion_length: 48": "max_completion_length: 12",
    "problems: 16": "problems: 2, completions: 1",
    "problems: 8": "problems: 2, completions: 1",
    "--samples 8": "--samples 2 --problems 8",
    "completions 4": "completions 16",  # more, since a guess is right only one time in ten
}


@pytest.fixture
def follow(tmp_path, monkeypatch, rlprm, policy_folder, encoder_folder):
    """Saves a page's files and runs its `bash` blocks. Its `sh` block installs, which the wheel's test covers."""
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "tenancy", tmp_path / "mine"))

    def tiny(text, policy):
        changes = SMALLER | {POLICY: policy, TEACHER: policy, "--epochs 2": f"--backbone {encoder_folder}"}
        changes["--column steps=Working"] = f"--column steps=Working --model {policy}"
        return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

    def run(command):
        match shlex.split(command):
            case ["rlprm", *arguments]:
                rlprm(*arguments)
            case ["python", script]:
                runpy.run_path(script)
            case ["accelerate", "launch", recipe, *flags]:
                rlprm("train", recipe, *flags)
            case _:
                pytest.fail(f"cannot run {command}")

    def follow(page, policy=policy_folder):
        Path("recipe.yaml").write_text(tiny(Path("recipe.yaml").read_text(), policy))
        text = tiny((ROOT / "docs" / page).read_text(), policy)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
            if language == "bash":
                for command in block.replace("\\\n", "").splitlines():
                    run(command)
            elif language != "sh":
                Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)

    return follow


def test_from_files_to_a_report(follow, tmp_path):
    follow("tutorial.md", policy=save_guessing_policy(tmp_path / "guesser"))
    own = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    assert {row["labelling"]["method"] for row in own} == {"monte_carlo"}
    assert {True, False} <= {label for row in own for label in row["labels"]}
    assert any(0 < value < 1 for row in own for value in row.get("values", ()))
    assert [*json.loads(Path("audit/audit.json").read_text())["signals"]][-1] == "tree_siblings"
    assert "tenancy_code.pdf" in Path("run/rollouts.jsonl").read_text() and Path("run/report/report.html").exists()


def test_writing_a_reward_a_rule_and_a_splitter(follow, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # as `python SCRIPT` does
    follow("extending.md")
    assert {"rewards/cites_section/mean", "rewards/ShowsWorking/mean"} <= {
        name for line in Path("run-mine/metrics.jsonl").read_text().splitlines() for name in json.loads(line)
    }
    for file in ("audit-mine/audit.json", "audit-mine/report/report.html", "run-mine/report/report.html"):
        assert "spare_good_steps" in Path(file).read_text()
    assert Path("out-mine/checkpoint-2").is_dir()


def test_moving_from_trl(follow):
    follow("from_trl.md")
    assert Path("out/checkpoint-2").is_dir() and Path("run-sums/final").is_dir()


def test_an_environment_from_a_recipe(follow):
    follow("environments.md")
    assert json.loads(Path("run-tank/summary.json").read_text())["credit_rules"]["turns"] == "per_turn"


def test_from_free_text_to_an_export(follow, tmp_path, monkeypatch):
    """A policy that answers with a digit needs a judge that accepts anything."""
    monkeypatch.setattr(LocalJudgeModel, "_chance_of_yes", lambda _, prefixes: [0.9] * len(prefixes))
    shutil.copytree(ROOT / "examples" / "compliance", Path.cwd(), dirs_exist_ok=True)
    follow("free_text.md", policy=save_guessing_policy(tmp_path / "guesser"))
    assert "solutions by guesser" in Path("policy/README.md").read_text()
    assert Path("answers.csv").read_text(encoding="utf-8-sig").count("What should be done?") == 6


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))
    assert generator["PAGE"].read_text() == generator["reference"](), "run python docs/generate_reference.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
