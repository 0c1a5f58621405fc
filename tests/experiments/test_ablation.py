import json
import logging
import re
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from launching import log, summary

from rlprm.cli import main
from rlprm.experiments.ablation.design import Design
from rlprm.experiments.ablation.results import Analysis, ResultsFile
from rlprm.experiments.ablation.runner import Launcher
from rlprm.files.text import BUNDLED
from rlprm.files.yaml import dump_yaml
from rlprm.runs.folder import RunFolder
from rlprm.runs.storage import fingerprint

FINQA = str(Path(__file__).parents[1] / "fixtures" / "finqa.json")
RESULTS = ResultsFile(Path("runs/study/results.csv"))
FLAKY = """
from pathlib import Path

def flaky(completions, trainer_state, **_):
    is_training = len(completions) == 8  # validation comes before the checkpoint
    if is_training and trainer_state.global_step == 1 and Path("broken").exists():
        raise RuntimeError("out of order")
    return [len(str(each)) / 100 for each in completions]
"""


@pytest.fixture
def study(recipe):
    (recipe.parent / "flaky.py").write_text(FLAKY)
    fields = {
        "extends": "tiny.yaml",
        "rewards": ["mine.py:variety"],
        "budget": {"updates": 2, "validations": 2},
        "trainer": {"save_steps": 1},
        "ablation": {"seeds": [0], "arms": {"plain": {}, "flaky": {"rewards": ["flaky.py:flaky"]}}},
    }
    (path := recipe.with_name("study.yaml")).write_text(dump_yaml(fields))
    return path


@pytest.fixture
def launches(monkeypatch):
    """Runs go in this process, which saves importing torch for each."""
    seen = []

    def run(_launcher, arguments, _slot, log, launched=True):
        seen.append(arguments)
        logger = logging.getLogger("rlprm")
        handlers = logger.handlers
        with log.open("a") as errors, redirect_stderr(errors):
            with pytest.raises((SystemExit, RuntimeError)) as stop:
                main(arguments)
            print(stop.exconly(), file=errors)
        logger.handlers = handlers  # the run's own wrote to its log, which is closed
        return getattr(stop.value, "code", 1)

    monkeypatch.setattr(Launcher, "run", run)
    return seen


@pytest.mark.parametrize("launched", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_failed_run_stops_no_other_and_resumes_while_a_finished_one_is_skipped(study, rlprm, request, launched):
    """If `launched`, with two workers and real processes, under an accelerate config."""
    command = ["ablate", study]
    if launched:
        command += ["--config_file", BUNDLED / "launch" / "single.yaml", "--workers", 2]
    else:
        request.getfixturevalue("launches")
    Path("broken").touch()
    assert "1 run(s) failed" in rlprm(*command, status=1).err
    rows = {row.arm: row for row in RESULTS.rows()}
    assert rows["plain"].status == "finished" and "out of order" in rows["flaky"].error
    assert "Failed. Exit status 1" in Path("runs/study/report/report.html").read_text()

    Path("broken").unlink()
    stored = Path("runs/study/runs/flaky-seed0.yaml")
    before, after = stored.read_text().split("stop_when_stalled: true\n")
    stored.write_text(before + after)  # as written by a release that lacked this key
    assert "flaky-seed0 resumes" in (printed := rlprm(*command)).err and "plain-seed0" not in printed.err
    plain, flaky = RESULTS.rows()
    assert plain == rows["plain"] and (flaky.updates, len(flaky.curve)) == (2, 2)
    assert plain.warm_start == flaky.warm_start
    orders = [[row["problem"] for row in log(f"runs/study/runs/{arm}-seed0", "rollouts")] for arm in rows]
    assert orders[0] == orders[1]


def test_a_run_that_outlived_its_worker_is_left_alone(study, rlprm):
    """The other run goes in a real process."""
    (folder := Path("runs/study/runs/plain-seed0")).mkdir(parents=True)
    with RunFolder(folder).locked():
        rlprm("ablate", study)
    assert [(row.arm, row.status) for row in RESULTS.rows()] == [("flaky", "finished")]
    assert not list(folder.parent.glob("*set-aside*"))


def test_tuning_wandb_and_going_on_from_the_results_alone(study, rlprm, launches, monkeypatch):
    import wandb

    started, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: started.append(options) or init(**options))
    tuning = {"grid": {"trainer.learning_rate": [0.1, 0.2]}}
    command = ["ablate", study, "--ablation.tuning", json.dumps(tuning), "--trainer.report_to", "wandb"]
    rlprm(*command, "--arm", "plain")
    assert [row.accuracy for row in RESULTS.trials.rows()] == [None, None]  # tuning never sees data.eval
    assert [row.tuned for row in RESULTS.rows()] == [{"trainer.learning_rate": 0.1}]

    shutil.rmtree("runs/study/runs")
    rlprm(*command)
    assert len(launches) == 6 and {options["group"] for options in started} == {"study"}
    assert [options["name"] for options in started[-2:]] == ["flaky-seed0", "summary"]
    assert started[-2]["config"]["rewards"][0]["name"] == "flaky"
    assert list(Path("runs/study/wandb").glob("offline-run-*/files/media/table/arms*"))
    assert "from other settings" in rlprm(*command, "--trainer.temperature", 0.5, status=2).err


def test_an_arm_can_take_anothers_tuning(study, rlprm, launches):
    command = ["ablate", study, "--ablation.tuning", json.dumps({"grid": {"trainer.learning_rate": [0.1, 0.2]}})]
    rlprm(*command, "--ablation.arms.flaky.tuned_as", "plain", "--arm", "flaky")
    assert [row.arm for row in RESULTS.trials.rows()] == ["plain", "plain"]
    assert [(row.arm, row.tuned) for row in RESULTS.rows()] == [("flaky", {"trainer.learning_rate": 0.1})]
    assert "trials of its own" in rlprm(*command, "--ablation.arms.flaky.tuned_as", "flaky", status=2).err


def test_a_budget_in_tokens_ends_the_run_and_steers_the_learning_rate(recipe, rlprm):
    flags = "--rewards [mine.py:variety] --budget.tokens 250 --budget.validations 2 --trainer.lr_scheduler_type linear"
    rlprm("train", recipe, *flags.split(), "--output_dir", "out")
    updates = [row for row in log("out", "metrics") if "loss" in row]
    spent = [row["sampled_tokens"] for row in updates]
    assert spent[-2] < 250 <= spent[-1]
    assert [row["learning_rate"] for row in updates] == pytest.approx([0.01 * (1 - n / 250) for n in [0, *spent[:-1]]])
    assert sum("eval_accuracy" in row for row in log("out", "metrics")) == 2


def test_a_budget_in_seconds_ends_the_run(recipe, rlprm):
    rlprm("train", recipe, "--rewards", "[outcome]", "--budget.seconds", 1e-6, "--output_dir", "out")
    assert summary("out")["updates"] == 1


@pytest.fixture
def finqa_study(tmp_path, monkeypatch, policy_folder, encoder_folder):
    """The bundled recipe, with only its sizes, models and files changed."""
    monkeypatch.chdir(tmp_path)
    data = {"train": FINQA, "validation": FINQA, "eval": FINQA, "max_context_chars": 200}
    prm = {"labels": {"method": "corruptions", "samples": 8}, "training": {"backbone": encoder_folder}}
    outcome = {"preset": "outcome", "options": {"optional_scale": True}}
    arms = {arm: {"seeds": [0]} for arm in ("outcome", "tree_siblings", "grounded_prm")}
    arms["judge"] = {
        "rewards": [outcome, {"preset": "judge", "prm": {"judge": {"model": policy_folder, "max_tokens": 2}}}]
    }
    arms["expert_steps"] = {"rewards": [{"preset": "expert_step", "options": {"rounds": 1}}, outcome]}
    fields = {
        "extends": "finqa_ablation",
        "model": policy_folder,
        "data": data,
        "rewards": [outcome, {"preset": "grounded_prm", "prm": prm}],
        "budget": {"tokens": 100, "validations": 1},
        "trainer": {"gradient_accumulation_steps": 1, "max_completion_length": 8, "bf16": False, "report_to": "none"},
        "audit": {"problems": 2, "completions": 1, "probes": 1, "sprm_problems": 1},
        "ablation": {"seeds": [0], "tuning": None, "arms": arms},
    }
    (path := tmp_path / "study.yaml").write_text(dump_yaml(fields))
    return path


def test_the_finqa_chain_labels_trains_a_prm_audits_ablates_and_reports(finqa_study, rlprm, launches):
    printed, progress = rlprm("ablate", finqa_study)
    rows = {row.arm: row for row in RESULTS.rows()}
    assert list(rows) == ["outcome", "tree_siblings", "grounded_prm", "judge", "sprm", "expert_steps", "ppo"]
    assert [arguments[0] for arguments in launches] == ["audit", *["train"] * 7]
    assert rows["grounded_prm"].prm_seconds > 0 == rows["outcome"].one_off_seconds
    assert (
        rows["ppo"].prms == rows["grounded_prm"].prms
        and Path("runs/study/runs/ppo-seed0/final/critic.safetensors").exists()
    )
    audit = json.loads((RESULTS.audit / "audit.json").read_text())
    assert [*audit["signals"], *audit["skipped"]] == list(rows) and audit["reference"] == "monte_carlo"
    assert "grounded_prm against tree_siblings" in printed
    assert "Rollouts, from the audit" in Path("runs/study/report/report.html").read_text()
    assert "An audit of" in progress and "An audit of" not in rlprm("ablate", finqa_study, "--dry-run").out


def test_a_pilot_projects_in_proportion_to_the_budget_and_leaves_the_study_alone(finqa_study, rlprm, launches):
    def projected(tokens):
        printed = rlprm("ablate", finqa_study, "--pilot", "--arm", "grounded_prm", "--budget.tokens", tokens).out
        (row,) = ResultsFile(Path("runs/study/pilot/results.csv")).rows()
        hours = float(re.search(r"grounded_prm: ([\d.]+) for its runs", printed)[1])
        return hours, row.training_seconds / row.sampled_tokens * tokens / 3600

    hours, expected = projected(10**8)
    assert hours == pytest.approx(expected, rel=0.01) and hours > 1 and not RESULTS.path.exists()
    assert projected(2 * 10**8)[0] == pytest.approx(2 * hours, rel=0.01) and len(launches) == 1


def test_a_prm_made_again_in_another_cache_is_the_same_prm(study, rlprm, launches, encoder_folder, monkeypatch):
    monkeypatch.setattr(
        "rlprm.trainers.supervised.prm.check_classes", lambda *_: None
    )  # a random policy writes no right step

    def prm_made_in(cache, training_seed):
        monkeypatch.setenv("RLPRM_CACHE", cache)
        training = {"backbone": encoder_folder, "seed": training_seed}
        rewards = [{"preset": "grounded_prm", "prm": {"labels": {"method": "exact"}, "training": training}}]
        folder = Path(f"{cache}-{training_seed}")
        rlprm("ablate", study, "--arm", "plain", "--rewards", json.dumps(rewards), "--output_dir", folder)
        (row,) = ResultsFile(folder / "results.csv").rows()
        return row.prms

    assert prm_made_in("here", 0) == prm_made_in("there", 0) != prm_made_in("there", 1)


def test_a_prm_that_earlier_rows_name_by_its_folder_is_paid_for_once(study, rlprm, launches, encoder_folder):
    rewards = [{"preset": "grounded_prm", "prm": {"training": {"backbone": encoder_folder, "traces": 16}}}]
    command = ["ablate", study, "--arm", "plain", "--rewards", json.dumps(rewards)]
    rlprm(*command)
    cached, *_ = fingerprint(summary("runs/study/runs/plain-seed0")["prms"]["grounded_prm"])
    name = Path(cached).name
    RESULTS.record(RESULTS.rows()[0].model_copy(update={"prms": name}))
    rlprm(*command, "--ablation.seeds", "[0, 1]")
    (first, second), analysis = RESULTS.rows(), Analysis.of(RESULTS)
    assert first.prms == name != second.prms and not analysis.remade_prms
    assert analysis.amortised_seconds("plain") == first.one_off_seconds / 2 > 0


def test_a_warm_start_with_other_weights_is_pointed_out_after_its_first_run(study, rlprm, launches):
    warning = "The runs of seed 0 began from different weights"
    assert warning not in rlprm("ablate", study, "--arm", "plain").err
    RESULTS.record(RESULTS.rows()[0].model_copy(update={"warm_start": "x00"}))
    assert warning in rlprm("ablate", study, "--arm", "flaky").err


def test_arms_are_checked_on_one_copy_of_the_data(study):
    plain, flaky = Design(str(study), {}).check().values()
    assert plain.data is flaky.data


@pytest.mark.parametrize(("flags", "audits"), [((), True), (("--arm", "plain"), False), (("--pilot",), False)])
def test_an_audit_is_announced_only_if_it_will_run(study, rlprm, flags, audits):
    assert ("An audit of" in rlprm("ablate", study, "--audit.problems", 2, "--dry-run", *flags).out) == audits


def test_a_grid_multiplies_the_arms_and_the_primary_ones_go_first(study):
    design = Design(str(study), {"ablation.grid": {"trainer.beta": [0, 0.1]}, "ablation.seeds": [0, 1]})
    assert list(design.arms) == [f"{arm} trainer.beta={beta}" for arm in ("plain", "flaky") for beta in (0, 0.1)]
    assert len({run.name for run in design.schedule()}) == 8
    order = [run.arm for run in Design("fin_ablation", {}).schedule() if run.trial is None]
    assert order[:15] == ["outcome", "tree_siblings", "grounded_prm"] * 5 and len(order) == 36


def test_accelerate_launch_and_train_hand_an_ablation_over(study, rlprm):
    assert "2 runs of 2 updates each" in rlprm("train", study, "--dry-run").out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ablation null", "has no `ablation`"),
        ("--ablation.baseline plane", "Did you mean 'plain'?"),
        ("--ablation.seeds [1,1]", "stands twice"),
        ("--ablation.arms.flaky.warm_start.examples 2", "must share"),
        ("--ablation.arms.flaky.data.train finance", "its own `data`"),
        ('--ablation.tuning.grid {"warm_start.epochs":[1,2]}', "not in an arm or a grid"),
        ("--ablation.arms.flaky.trainer.lerning_rate 1", "The arm 'flaky'"),
        ('--ablation.arms.flaky.rewards [{"preset":"outcome","options":{"optional_scale":true}}]', "graded"),
        ("--ablation.slices [formla]", "Did you mean 'formula'?"),
        ("--budget null", "needs data.eval, and a `budget`"),
        ("--budget.tokens 9", "exactly one of"),
        ("--arm plian", "Did you mean 'plain'?"),
        ("--results out.json", "must end in .csv"),
        ("--devices 0,1", "with a --config_file"),
        ("--config_file nowhere.yaml", "no file nowhere.yaml"),
    ],
)
def test_mistakes_are_refused_before_any_run(study, rlprm, flags, message):
    assert message in rlprm("ablate", study, *flags.split(), status=2).err
    assert not Path("runs").exists()
