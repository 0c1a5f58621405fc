"""A run's folder."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from rlprm.errors import UserError
from rlprm.runs.atomic import staging, write_text
from rlprm.runs.cache import ORIGIN, copy_cached

FORMAT = 1
"""Of summary.json, and of the logs beside it."""

METRICS, ROLLOUTS, PREDICTIONS = "metrics.jsonl", "rollouts.jsonl", "predictions.jsonl"
ANSWERS, SUMMARY = "answers.jsonl", "summary.json"
CHECKPOINTS = "checkpoint-*/trainer_state.json"
"""The pattern of whole ones."""
LOCK = ".lock"
WARM_START, PRMS, SCORER = "warm_start", "prms/", "scorer"
"""Of the copies under stages/. A PRM goes by its reward's name, or in a search by `SCORER`."""
_PREVIOUS, _STAGES = "previous", "stages"


@dataclass
class RunFolder:
    path: Path
    _resumed: tuple[str, int | None] | None = field(default=None, init=False, repr=False)
    """What `resume` was given, until it takes effect."""

    @classmethod
    def claim(cls, output_dir: str | None, name: str, resumes_from: str | None = CHECKPOINTS) -> Self:
        """A folder that no other run has: `output_dir`, or by default a new one under runs/.

        `resumes_from` is the pattern of the files that the command's --resume needs.
        """
        try:
            path = Path(output_dir).expanduser() if output_dir else _new_folder(name)
            path.mkdir(parents=True, exist_ok=True)
            if any(each.name != LOCK for each in path.iterdir()):
                raise FileExistsError
            (path / "recipe.yaml").touch(exist_ok=False)  # of two runs that start together, one fails here
        except FileExistsError:
            can_resume = resumes_from and any(path.glob(resumes_from))
            otherwise = ", or pass --resume to continue" if can_resume else ""
            raise UserError(f"{output_dir} is in use. Choose another output_dir{otherwise}.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {output_dir or 'runs'}: {error.strerror}. Set another output_dir."
            ) from None
        return cls(path.resolve())

    @classmethod
    @contextmanager
    def begin(cls, output_dir: str | None, name: str, recipe: str, resumes_from: str = CHECKPOINTS) -> Iterator[Self]:
        """A new run's folder, claimed and locked, with its recipe. It is given back if the run leaves nothing."""
        folder = cls.claim(output_dir, name, resumes_from)
        try:
            with folder.locked():
                write_text(folder.recipe, recipe)
                yield folder
        finally:
            folder.release_if_unused()

    @classmethod
    def reopen(cls, output_dir: str | None, recipe: Path) -> Self:
        """The folder of a run that is to go on."""
        if output_dir is None and recipe.name != "recipe.yaml":
            raise UserError("--resume needs the run's folder. Pass --output_dir, or run the recipe.yaml inside it.")
        if not (folder := cls(Path(output_dir or recipe.parent).expanduser().resolve())).recipe.is_file():
            raise UserError(f"{folder.path} holds no run, so there is no checkpoint. Start one, without --resume.")
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from writing here. The system lifts the lock when this one dies."""
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Go on in a copy of it.") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def is_run(self) -> bool:
        """Of training or of a search."""
        return self.recipe.is_file() and any((self.path / log).is_file() for log in (METRICS, ANSWERS))

    @property
    def is_finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    def summary(self) -> dict[str, Any]:
        return json.loads((self.path / SUMMARY).read_text(encoding="utf-8"))

    def keep(self, name: str, stage: str) -> str:
        """The run's own copy of a cached warm start or PRM. One that it holds already stays."""
        if not (copy := self.path / _STAGES / name).is_dir():
            copy_cached(stage, copy)
        return str(copy)

    def stages(self) -> dict[str, str]:
        """The folders of its warm start and PRMs. Where it holds no copy, those that its summary names."""
        summary, root = self.summary() if self.is_finished else {}, self.path / _STAGES
        found = {PRMS + name: path for name, path in summary.get("prms", {SCORER: summary.get("scorer")}).items()}
        found[WARM_START] = summary.get("starting_policy") or summary.get("policy")
        copies = (note.with_suffix("") for note in root.rglob(f"*{ORIGIN}"))
        found |= {copy.relative_to(root).as_posix(): str(copy) for copy in copies}
        return {name: path for name, path in found.items() if path and Path(path).is_dir()}

    def only_prm(self) -> str:
        prms = [path for name, path in sorted(self.stages().items()) if name != WARM_START]
        if len(prms) != 1:
            remedy = f"Name one of them: {', '.join(prms)}" if prms else "Name a PRM's own folder"
            raise UserError(f"The run {self.path} has {len(prms) or 'no'} PRMs on this machine. {remedy}.")
        return prms[0]

    def release_if_unused(self) -> None:
        """Give up the claim of a run that failed before it had any result."""
        if {each.name for each in self.path.iterdir()} - {LOCK, _STAGES} == {self.recipe.name}:
            shutil.rmtree(self.path / _STAGES, ignore_errors=True)
            (self.path / LOCK).unlink(missing_ok=True)
            self.recipe.unlink()

    def last_checkpoint(self) -> tuple[Path, int]:
        """The newest whole checkpoint, and its update."""
        found = {
            int(match[1]): state.parent
            for state in self.path.glob(CHECKPOINTS)
            if (match := re.fullmatch(r"checkpoint-(\d+)", state.parent.name))
        }
        if not found:
            raise UserError(f"{self.path} has no checkpoint to resume from. Start a new run, without --resume.")
        return found[max(found)], max(found)

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        self._rewind()
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)

    def read(self, name: str) -> Iterable[dict[str, Any]]:
        """A log's rows, less a last line that an interruption left unfinished."""
        if (self.path / name).exists():
            with (self.path / name).open(encoding="utf-8") as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))

    def drop_torn_row(self, name: str) -> None:
        if (self.path / name).exists():
            with (self.path / name).open("r+b") as file:
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def resume(self, recipe: str, update: int | None = None) -> None:
        """Go on under this recipe, and drop what was logged after `update`, which will be logged again.

        Nothing changes until there is something new to write, so a launch that fails first leaves the run as it was.
        """
        self._resumed = recipe, update

    def _rewind(self) -> None:
        if self._resumed is None:
            return
        (recipe, update), self._resumed = self._resumed, None
        if self.is_finished:  # its results are kept until there are new ones
            (previous := self.path / _PREVIOUS).mkdir(exist_ok=True)
            if (self.path / PREDICTIONS).exists():
                shutil.copyfile(self.path / PREDICTIONS, previous / PREDICTIONS)
            (self.path / SUMMARY).replace(previous / SUMMARY)
        write_text(self.recipe, recipe)
        if update is None:
            return
        for name in (METRICS, ROLLOUTS, PREDICTIONS):
            scratch = staging(self.path / name)
            scratch.unlink(missing_ok=True)
            kept = (row for row in self.read(name) if row["update"] <= update and row.get("phase") != "after")
            self.append(scratch.name, kept)
            scratch.replace(self.path / name)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._rewind()
        write_text(self.path / SUMMARY, json.dumps({"format": FORMAT, **summary}, indent=2) + "\n")
        for name in (SUMMARY, PREDICTIONS):
            (self.path / _PREVIOUS / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / _PREVIOUS).rmdir()


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(parents=True)
            break
    return path
