"""Carrying out a design's runs, each in a process of its own, and recording their results.

Runs are claimed through lock files, so any number of workers, on any machines that share the folder, can work through
the same schedule.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils.other import get_free_port
from filelock import FileLock, Timeout
from more_itertools import map_reduce

from rlprm.config.recipe import Recipe, saved_recipe
from rlprm.errors import RunError, UserError
from rlprm.experiments.ablation.design import Design, Overrides, Run
from rlprm.experiments.ablation.results import Outline, ResultsFile, RunResult, to_bits, unpaired_seeds
from rlprm.runs.folder import CHECKPOINTS, LOCK, METRICS, PREDICTIONS, RunFolder
from rlprm.runs.machine import on_stop_signals
from rlprm.runs.storage import write_text

logger = logging.getLogger(__name__)

_COST = "seconds/devices"
_UNTUNED: dict[str, Any] = {"status": "failed", "error": "Not all of its tuning trials ran, or all failed."}

Slot = dict[str, str]
"""The environment variables that confine a run to its share of the machine."""


class Launcher:
    """`devices` holds a list of GPUs, such as "0,1", for each run at a time. Without any, `workers` share the cores."""

    def __init__(self, config_file: str | None = None, devices: Sequence[str] = (), workers: int = 1) -> None:
        if "LOCAL_RANK" in os.environ:
            raise UserError("An ablation launches its own runs. Start it with `rlprm ablate`, and give --config_file.")
        if devices and workers > 1:
            raise UserError("Each --devices is one worker. Leave out --workers.")
        if config_file and not Path(config_file).is_file():
            raise UserError(f"--config_file: there is no file {config_file}. `rlprm init` copies out the bundled ones.")
        for own in devices:
            if not re.fullmatch(r"[\w/-]+(,[\w/-]+)*", own) or ("," in own and not config_file):
                raise UserError(f"--devices {own}: write one GPU's number; or several, like 0,1, with a --config_file.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = len(devices) or workers
        threads = {"OMP_NUM_THREADS": str(max(cores // count, 1))} if count > 1 and not config_file else {}
        self.slots: list[Slot] = [threads | {"CUDA_VISIBLE_DEVICES": own} for own in devices] or [threads] * workers
        self._config_file = config_file
        self._children: list[subprocess.Popen[bytes]] = []
        self.stopped_with = 0

    def run(self, arguments: Sequence[str], slot: Slot, log: Path, launched: bool = True) -> int:
        """Its exit status. `launched` is whether it goes under the accelerate config, if there is one."""
        launcher = []
        if self._config_file and launched:
            launcher = ["-m", "accelerate.commands.launch", "--config_file", self._config_file]
            launcher += ["--main_process_port", str(get_free_port())]
            if gpus := slot.get("CUDA_VISIBLE_DEVICES"):
                launcher += ["--num_processes", str(len(gpus.split(",")))]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "900"} | inherited | slot
        with log.open("ab") as output:
            command = [sys.executable, *launcher, "-m", "rlprm", *arguments]
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._children.append(child)
        if self.stopped_with:  # the request came while this worker waited for a lock
            child.terminate()
        return child.wait()

    def stop(self, number: int, _: Any) -> None:
        """Handles a signal: runs are asked to save and stop, and no more are started."""
        self.stopped_with = 128 + number
        for child in self._children:
            child.terminate()  # does nothing to one that has ended


class Runner:
    def __init__(
        self, design: Design, folder: Path, results: ResultsFile, launcher: Launcher, outline: Outline
    ) -> None:
        self.design, self.folder, self.results, self.launcher = design, folder, results, launcher
        self._began = _now()
        if (self.folder / "recipe.yaml").exists():
            raise UserError(f"{self.folder} holds a single run. Choose another output_dir.")
        try:
            for folder in (self.folder / "runs", self.results.path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            self.results.open(outline, {arm: self.design.digest(arm) for arm in self.design.arms})
        except OSError as error:
            raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Choose another folder.") from None

    def run_all(self, arms: Sequence[str]) -> None:
        """The runs of these arms, or of all if none is named."""
        runs = [run for run in self.design.schedule() if not arms or run.arm in arms]
        with on_stop_signals(self.launcher.stop), ThreadPoolExecutor(len(self.launcher.slots)) as pool:
            for worker in [pool.submit(self._work, runs, slot) for slot in self.launcher.slots]:
                worker.result()
        if status := self.launcher.stopped_with:
            raise RunError("Finished runs are kept. The same command goes on from here.", status)

    def _work(self, runs: list[Run], slot: Slot) -> None:
        for run in runs:
            with suppress(Timeout):  # another worker has it
                self._carry_out(run, slot, wait=False)

    def _carry_out(self, run: Run, slot: Slot, wait: bool) -> None:
        with FileLock(self.folder / "runs" / f".{run.name}.lock", timeout=-1 if wait else 0):
            if self.launcher.stopped_with or self._result_of(run):
                return
            tuned = self._tuned(run, slot) if run.trial is None else self.design.tuning_points[run.trial]
            found = _UNTUNED if tuned is None else self._train(run, self.design.recipe(run, tuned), slot)
            if found is None or (self.launcher.stopped_with and "error" in found):
                return
            digest = self.design.digest(run.arm)
            row = RunResult(arm=run.arm, seed=run.seed, tuned=tuned or {}, design=digest, ended=_now(), **found)
            self._file_of(run).record(row, is_trial=run.trial is not None)
            logger.info("%s %s. %s", run.name, row.status, row.error or row.stalled)
            self._check_pairing(run.seed)

    def _check_pairing(self, seed: int) -> None:
        """Warns at once, and of trials too, so that no whole study is paid for first."""
        rows = [*self.results.rows(), *self.results.trials.rows()]
        if seed in unpaired_seeds(row for row in rows if row.arm in self.design.arms):
            logger.warning(
                "The runs of seed %d began from different weights, which weakens their pairing. To keep it, remove the "
                "new rows and their folders, and go on with the earlier runs' $RLPRM_CACHE or kind of hardware.",
                seed,
            )

    def _file_of(self, run: Run) -> ResultsFile:
        return self.results if run.trial is None else self.results.trials

    def _result_of(self, run: Run) -> RunResult | None:
        """Its row, unless that is a failure from before this command, which is tried again."""
        for row in self._file_of(run).rows():
            is_own = (row.arm, row.seed) == (run.arm, run.seed)
            is_own &= run.trial is None or row.tuned == self.design.tuning_points[run.trial]
            if is_own and (row.status == "finished" or row.ended >= self._began):
                return row
        return None

    def _tuned(self, run: Run, slot: Slot) -> Overrides | None:
        """The best trial's point, or the first of equals. An arm keeps it once one of its runs has finished."""
        if earlier := [row for row in self.results.rows() if row.arm == run.arm and row.status == "finished"]:
            return earlier[0].tuned
        if not (trials := self.design.trials(run.arm)):
            return {}
        for trial in trials:
            self._carry_out(trial, slot, wait=True)
        rows = list(map(self._result_of, trials))
        finished = [row for row in rows if row and row.status == "finished"]
        return max(finished, key=lambda row: row.validation or 0).tuned if finished and all(rows) else None

    def _train(self, run: Run, recipe: Recipe, slot: Slot) -> dict[str, Any] | None:
        """The columns of its row, or None if it was asked to stop."""
        folder = RunFolder(self.folder / "runs" / run.name)
        if folder.path.exists():  # a run may outlive the worker that launched it; then this raises Timeout
            with FileLock(folder.path / LOCK, timeout=0):
                pass
        file, log = folder.path.with_suffix(".yaml"), folder.path.with_suffix(".log")
        # Compared as settings, since a later release may write the same recipe with more keys.
        changes_no_result = {"prm_check": recipe.prm_check}
        is_same = (
            file.exists() and saved_recipe(file).model_copy(update=changes_no_result).to_yaml() == recipe.to_yaml()
        )
        if is_same and folder.is_finished and "error" not in (found := measurements(folder)):
            return found
        resume = is_same and any(folder.path.glob(CHECKPOINTS))
        if not resume:
            set_aside(folder.path)
        write_text(file, recipe.to_yaml())
        logger.info("%s %s; its log is %s", run.name, "resumes" if resume else "starts", log)
        command = ["train", str(file), "--output_dir", str(folder.path), *["--resume"] * resume]
        status = self.launcher.run(command, slot, log)
        if folder.is_finished:
            for checkpoint in folder.path.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            return measurements(folder)
        return {"status": "failed", "error": f"Exit status {status}: {last_error(log)}"} if status else None


def measurements(folder: RunFolder) -> dict[str, Any]:
    """A finished run's columns. Costs come from the logs, which cover each launch of a resumed run exactly once."""
    summary, logs = folder.summary(), list(folder.read(METRICS))
    answers = map_reduce(folder.read(PREDICTIONS), itemgetter("phase"), lambda row: row.get("correct"))
    if ungraded := answers.get("after", []).count(None):  # runs are paired problem by problem
        return {"status": "failed", "error": f"{ungraded} held-out answers could not be graded; see predictions.jsonl."}
    accuracies = {phase: round(fmean(f for f in flags if f is not None), 6) for phase, flags in answers.items()}
    curve, updates = list(_curve(logs)), [row for row in logs if _COST in row]
    scoring = sum(row[_COST] * row.get("seconds/scoring", 0) / row["step_time"] for row in updates)
    prms = [Path(path) for path in summary["prms"].values() if path]
    return {
        "accuracy": accuracies.get("after"),
        "accuracy_before": accuracies.get("before"),
        "validation": curve[-1][2] if curve else None,
        **{key: summary[key] for key in ("updates", "sampled_tokens", "scorer_tokens")},
        "training_seconds": round(sum(row[_COST] for row in updates), 1),
        "scoring_seconds": round(scoring, 1),
        "labelling_seconds": round(sum(stages.get("labels", 0) for stages in summary["prm_seconds"].values()), 1),
        "prm_seconds": round(sum(stages.get("prm", 0) for stages in summary["prm_seconds"].values()), 1),
        "prms": " ".join(_weights_digest(prm) if any(prm.glob("*.safetensors")) else prm.name for prm in prms),
        "warm_start": _weights_digest(Path(summary["starting_policy"])),
        "hardware": f"{summary['world_size']} x {summary['device']}",
        "stalled": summary.get("stalled") or "",
        "curve": curve,
        "correct": to_bits([*map(bool, answers["after"])]) if "after" in answers else "",
    }


def _curve(logs: list[dict[str, Any]]) -> Iterator[tuple[int, float, float]]:
    tokens, seconds, last = 0, 0.0, None
    for row in logs:
        tokens, seconds = row.get("sampled_tokens", tokens), seconds + row.get(_COST, 0)
        if "eval_accuracy" in row and row["update"] != last:  # a resumed run validates on starting, again
            last = row["update"]
            yield int(tokens), round(seconds, 1), round(row["eval_accuracy"], 4)


def _weights_digest(model: Path) -> str:
    """Of the end of each file, which any training changes."""
    digest = sha256()
    for file in sorted(model.glob("*.safetensors")):
        with file.open("rb") as weights:
            weights.seek(max(file.stat().st_size - 2**24, 0))
            digest.update(weights.read())
    return f"x{digest.hexdigest()[:8]}"


def set_aside(folder: Path) -> None:
    if folder.exists():
        folder.rename(folder.with_name(f"{folder.name}.set-aside-{datetime.now():%Y%m%d-%H%M%S-%f}"))


def last_error(log: Path) -> str:
    """Not the one that a launcher adds, which only says that its child failed."""
    lines = [line.strip() for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if re.search("Error: |Stopped: ", line)]
    own = [line for line in errors if not re.search("CalledProcessError|ChildFailedError", line)]
    return (own or lines or [""])[-1][:300]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
