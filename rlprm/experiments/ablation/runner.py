"""Carrying out a design. Runs are claimed through lock files, so any number of workers, on any machines that share
the folder, can work through the same schedule."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlprm.config.recipe import Recipe
from rlprm.errors import RunError
from rlprm.experiments.ablation.design import Design, Overrides, Run
from rlprm.experiments.ablation.processes import Launcher, Slot
from rlprm.experiments.ablation.results import ResultsFile, RunResult, measurements
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import CHECKPOINTS, LOCK, RunFolder

logger = logging.getLogger(__name__)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Runner:
    design: Design
    folder: Path
    ledger: ResultsFile
    launcher: Launcher
    began: str = field(default_factory=_now)

    def run_all(self, runs: list[Run]) -> None:
        with self.launcher.forwarding_signals(), ThreadPoolExecutor(len(self.launcher.slots)) as pool:
            for worker in [pool.submit(self._work, runs, slot) for slot in self.launcher.slots]:
                worker.result()
        if status := self.launcher.stopped_with:
            raise RunError("Finished runs are kept. The same command goes on from here.", status)

    def _work(self, runs: list[Run], slot: Slot) -> None:
        for run in runs:
            try:
                self._carry_out(run, slot, wait=False)
            except Timeout:  # another worker has it
                continue

    def _carry_out(self, run: Run, slot: Slot, wait: bool) -> None:
        (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "runs" / f".{run.name}.lock", timeout=-1 if wait else 0):
            if self.launcher.stopped_with or self._settled(run):
                return
            tuned = self._tuned(run, slot) if run.trial is None else self.design.tuning_points[run.trial]
            found: dict[str, Any] | None = {
                "status": "failed",
                "error": "Not all of its tuning trials ran, or all failed.",
            }
            if tuned is not None:
                found = self._train(run, self.design.recipe(run, tuned), slot)
            if found is None or (self.launcher.stopped_with and "error" in found):
                return
            about: dict[str, Any] = {"tuned": tuned or {}, "design": self.design.digest(run.arm), "ended": _now()}
            row = RunResult(arm=run.arm, seed=run.seed, **about, **found)
            self._ledger_of(run).record(row, by_tuning=run.trial is not None)
            logger.info("%s %s. %s", run.name, row.status, row.error or row.stalled)
            self._check_pairing(row)

    def _check_pairing(self, row: RunResult) -> None:
        """Said at once, and of trials too, so that no whole study is paid for first."""
        rows = [each for each in (*self.ledger.rows(), *self.ledger.trials.rows()) if each.arm in self.design.arms]
        if len({each.warm_start for each in rows if each.seed == row.seed and each.status == "finished"}) > 1:
            logger.warning(
                "The runs of seed %d began from different weights, which weakens their pairing. To keep it, remove the "
                "new rows and their folders, and go on with the earlier runs' $RLPRM_CACHE or kind of hardware.",
                row.seed,
            )

    def _ledger_of(self, run: Run) -> ResultsFile:
        return self.ledger if run.trial is None else self.ledger.trials

    def _settled(self, run: Run) -> RunResult | None:
        """Its row, unless that is a failure from before this command, which is tried again."""
        for row in self._ledger_of(run).rows():
            is_own = (row.arm, row.seed) == (run.arm, run.seed)
            is_own &= run.trial is None or row.tuned == self.design.tuning_points[run.trial]
            if is_own and (row.status == "finished" or row.ended >= self.began):
                return row
        return None

    def _tuned(self, run: Run, slot: Slot) -> Overrides | None:
        """Of equal trials, the first. An arm keeps its choice once one of its runs has finished."""
        if earlier := [row for row in self.ledger.rows() if row.arm == run.arm and row.status == "finished"]:
            return earlier[0].tuned
        if not (trials := self.design.trials(run.arm)):
            return {}
        for trial in trials:
            self._carry_out(trial, slot, wait=True)
        rows = list(map(self._settled, trials))
        finished = [row for row in rows if row and row.status == "finished"]
        return max(finished, key=lambda row: row.validation or 0).tuned if finished and all(rows) else None

    def _train(self, run: Run, recipe: Recipe, slot: Slot) -> dict[str, Any] | None:
        """None if it was asked to stop."""
        folder = RunFolder(self.folder / "runs" / run.name)
        if folder.path.exists():  # a run may outlive the worker that launched it; then this raises Timeout
            with FileLock(folder.path / LOCK, timeout=0):
                pass
        file, log = folder.path.with_suffix(".yaml"), folder.path.with_suffix(".log")
        is_same = file.exists() and file.read_text(encoding="utf-8") == recipe.to_yaml()
        known_prms = {prm for row in self.ledger.rows() for prm in row.prms.split()}
        if is_same and folder.is_finished:
            return measurements(folder, known_prms)
        resume = is_same and any(folder.path.glob(CHECKPOINTS))
        if not resume:
            set_aside(folder.path)
        write_text(file, recipe.to_yaml())
        logger.info("%s %s; its log is %s", run.name, "resumes" if resume else "starts", log)
        status = self.launcher.run(
            ["train", str(file), "--output_dir", str(folder.path), *["--resume"] * resume], slot, log
        )
        if folder.is_finished:
            for checkpoint in folder.path.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            return measurements(folder, known_prms)
        return {"status": "failed", "error": f"Exit status {status}: {last_error(log)}"} if status else None


def set_aside(folder: Path) -> None:
    if folder.exists():
        folder.rename(folder.with_name(f"{folder.name}.set-aside-{datetime.now():%Y%m%d-%H%M%S-%f}"))


def last_error(log: Path) -> str:
    """Passing over what a launcher adds."""
    lines = [line.strip() for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    launchers = ("CalledProcessError", "ChildFailedError")
    errors = [
        line for line in lines if ("Error: " in line or "Stopped: " in line) and not any(map(line.count, launchers))
    ]
    return (errors or lines or [""])[-1][:300]
