"""The tutorials' commands, as written but at tiny size; the reference; and the links between pages."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLER = {
    "examples: 24, epochs: 3": "examples: 2, epochs: 1",
    "max_steps: 12,": "max_steps: 2, bf16: false, report_to: none, gradient_accumulation_steps: 1,",
    "max_completion_length: 48": "max_completion_length: 12",
    "problems: 16": "problems: 2, completions: 1",
    "problems: 8": "problems: 2, completions: 1",
    "--samples 8": "--samples 2 --problems 8",
    "--problems 16": "--problems 2",
}


@pytest.fixture
def follow(tmp_path, monkeypatch, rlprm, policy_folder, encoder_folder):
    """Saves a page's files and runs its `bash` blocks. Its `sh` block installs, which the wheel's test covers."""
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "tenancy", tmp_path / "mine"))
    changes = SMALLER | {POLICY: policy_folder, "--epochs 2": f"--backbone {encoder_folder}"}
    changes["--column steps=Working"] = f"--column steps=Working --model {policy_folder}"

    def tiny(text):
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

    def follow(page):
        Path("recipe.yaml").write_text(tiny(Path("recipe.yaml").read_text()))
        for language, block in re.findall(r"```(\w+)\n(.*?)```", tiny((ROOT / "docs" / page).read_text()), re.S):
            if language == "bash":
                for command in block.replace("\\\n", "").splitlines():
                    run(command)
            elif language != "sh":
                Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)

    return follow


def test_from_files_to_a_report(follow, rlprm, monkeypatch):
    from rlprm.labelling import labeller

    # A random policy never finishes an answer, so Monte-Carlo labelling would leave nothing to measure.
    real = labeller.LabelSettings.model_validate
    planted = {"method": "corruptions", "monte_carlo": {}}
    monkeypatch.setattr(
        labeller.LabelSettings, "model_validate", lambda fields: real(fields) and real(fields | planted)
    )
    follow("tutorial.md")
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
    follow("tutorial_trl.md")
    assert Path("out/checkpoint-2").is_dir() and Path("run-sums/final").is_dir()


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
