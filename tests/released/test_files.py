"""What users stored with a release opens whole. write_files.py had each release's own code write these files."""

import csv
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from released.project import ARCHIVE, FOLDER, LABELLING, popen_in_process, traces
from safetensors.torch import load_file

from rlprm import load_scorer, read_labels

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it repeats a CPU's samples; hide the GPUs")


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    with FileLock(FOLDER.with_suffix(".lock"), mode=0o666):
        shutil.rmtree(FOLDER, ignore_errors=True)  # left by a test that was killed
        FOLDER.mkdir()
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(FOLDER, filter="data")
        monkeypatch.chdir(FOLDER)
        monkeypatch.setenv("RLPRM_CACHE", str(FOLDER / "cache"))
        yield
        shutil.rmtree(FOLDER)


def read_json(file):
    return json.loads(Path(file).read_text())


def read_rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def read_csv(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def weights(file):
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(file).items())])


def tear(file, share):
    """As a process that was killed leaves it. Returns the lines that it had."""
    whole = Path(file).read_text()
    Path(file).write_text(whole[: int(len(whole) * share)])
    return whole.splitlines()


def test_the_files_are_of_the_released_formats():
    formats = {"prm-1/prm.json": 1, "prm-2/prm.json": 2, "study-1/results.json": 1, "study-2/results.json": 2}
    assert {file: read_json(file)["format"] for file in formats} == formats


@pytest.mark.parametrize("name", ["prm-1", "prm-2", "causal", "agent", "sprm"])
def test_a_scorer_gives_the_scores_and_evidence_that_it_gave(name):
    folder = "expected/grpo" if name == "sprm" else name
    verdicts = load_scorer(folder, placement={"precision": "float32"}).score(traces())
    for verdict, expected in zip(verdicts, read_json(f"expected/{name}.json"), strict=True):
        assert verdict.scores == pytest.approx(expected["scores"], abs=1e-5)
        assert [[passage.text for passage in step] for step in verdict.evidence] == expected["evidence"]


def numbers(row):
    """But for the interval of a run's change in accuracy, which the changelog says is worked out in another way."""
    cells = (cell for column, cell in row.items() if not column.startswith("Change in points: "))
    return [cell for cell in cells if re.fullmatch(r"[-+\d.e]+", cell)]


@pytest.mark.parametrize("folder", ["run", "audit", "study-1", "study-2"])
def test_a_report_has_the_numbers_that_it_had(rlprm, folder):
    rlprm("report", folder, "--out", "report")
    tables = sorted(Path("expected", folder).glob("*.csv"))
    assert tables
    for table in tables:
        old, new = read_csv(table), read_csv(Path("report", table.name))
        assert list(map(numbers, new)) == list(map(numbers, old)), table.name


@on_cpu
@pytest.mark.parametrize("run", ["grpo", "ppo"])
def test_an_unfinished_run_ends_with_the_weights_that_its_release_gave_it(rlprm, run):
    logs = {name: read_rows(f"{run}/{name}.jsonl") for name in ("metrics", "rollouts", "predictions")}
    expected = Path("expected", run)
    files = [file.relative_to(expected) for file in expected.rglob("*.safetensors")]  # the policy, heads and PRM
    saved = {file: weights(Path(run, "checkpoint-3", file)) for file in files}
    recipe = Path(run, "recipe.yaml")  # the changelog's steps for rollouts with no answer, and for SPRM
    text = recipe.read_text().replace("options: {}", "options: {truncated: 0, unparsable: 0}", 1)
    recipe.write_text(text.replace("options:\n    learning_rate:", "options:\n    warmup: 0\n    learning_rate:"))
    rlprm("train", recipe, "--resume")

    assert len(files) == 3
    for file in files:
        found, wanted = weights(Path(run, "final", file)), weights(expected / file)
        assert (found - wanted).norm() <= 0.02 * (saved[file] - wanted).norm(), file
    for state in expected.rglob("upkeep.json"):
        found, wanted = (read_json(folder / state.relative_to(expected)) for folder in (Path(run, "final"), expected))
        for key in ("temperature", "bias"):
            assert found["calibration"][key] == pytest.approx(wanted["calibration"][key], rel=0.01)
    assert all(read_rows(f"{run}/{name}.jsonl")[: len(rows)] == rows for name, rows in logs.items())
    assert read_json(f"{run}/summary.json")["updates"] == 4
    rlprm("report", run)


@pytest.mark.parametrize("run", ["first-run", "run", "trees"])
def test_a_finished_run_is_evaluated_and_goes_on(rlprm, run):
    rlprm("eval", run, "--samples", 0, "--output_dir", "again")
    assert read_json("again/summary.json")["greedy"]["accuracy"] == read_json(f"{run}/summary.json")["accuracy_after"]
    assert "PRM: " not in rlprm("train", f"{run}/recipe.yaml", "--resume", "--trainer.max_steps", 3).err
    assert [row["update"] for row in read_rows(f"{run}/metrics.jsonl") if "loss" in row] == [1, 2, 3]


@pytest.mark.parametrize("search", ["search", "search_cached"])
def test_a_search_has_the_numbers_that_it_had(rlprm, search):
    """But for the intervals of gains, which the changelog says are worked out in another way."""

    def results():
        text = Path(search, "summary.json").read_text()
        summary = json.loads(text, object_hook=lambda fields: fields | {"gain_interval": None})
        return [summary[key] for key in ("greedy", "best_of_n", "curve", "other_sets")]

    before = results()
    rlprm("search", search, "--resume")
    assert results() == before


@on_cpu
@pytest.mark.parametrize("search", ["search", "search_cached"])
def test_an_unfinished_search_ends_with_the_answers_that_its_release_gave(rlprm, search):
    Path(search, "summary.json").unlink()
    whole = tear(f"{search}/answers.jsonl", 0.5)
    rlprm("search", f"{search}.yaml", "--output_dir", search, "--resume")
    found = read_rows(f"{search}/answers.jsonl")
    assert found[0] == json.loads(whole[0])
    assert [row["response"] for row in found] == [json.loads(line)["response"] for line in whole]


@on_cpu
@pytest.mark.parametrize("name", LABELLING)
def test_labels_are_read_and_a_half_written_file_resumes(rlprm, name):
    def labels():
        return json.loads(json.dumps([[each.trace.steps, each.labels, each.outcome] for each in read_labels(file)]))

    file, expected = f"{name}.jsonl", read_json(f"expected/{name}.json")
    assert labels() == expected
    tear(file, 0.9)
    rlprm("prm", "label", *LABELLING[name].split(), "--out", file)
    assert labels() == expected


@pytest.mark.parametrize("study", ["study-1", "study-2"])
def test_an_unfinished_ablation_goes_on_and_repeats_nothing(rlprm, monkeypatch, study):
    finished, trials = read_csv(f"{study}/results.csv"), read_csv(f"{study}/results_tuning.csv")
    monkeypatch.setattr("subprocess.Popen", popen_in_process(launches := []))
    rlprm("ablate", "study.yaml", "--output_dir", study)

    (launch,) = launches
    assert "--resume" in launch and launch[1].endswith("variety-seed0.yaml")
    *earlier, new = read_csv(f"{study}/results.csv")
    assert all(old.items() <= kept.items() for old, kept in zip(finished, earlier, strict=True))
    assert (new["arm"], new["status"], new["updates"]) == ("variety", "finished", "4")
    assert read_csv(f"{study}/results_tuning.csv") == trials
