"""A run's folder, and the model cards in it."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, Self

from rlprm.errors import UserError, writing
from rlprm.files.text import markdown_literal
from rlprm.files.yaml import dump_yaml
from rlprm.runs.storage import ORIGIN, copy_cached, lock, staging, write_text

FORMAT = 1
"""Of summary.json, and of the logs beside it."""

METRICS, ROLLOUTS, PREDICTIONS = "metrics.jsonl", "rollouts.jsonl", "predictions.jsonl"
ANSWERS, SUMMARY, PRM_CHECK = "answers.jsonl", "summary.json", "prm_check.json"
CHECKPOINTS = "checkpoint-*/trainer_state.json"
"""The pattern of whole ones."""
LOCK = ".lock"
WARM_START, PRMS, SCORER = "warm_start", "prms/", "scorer"
"""Of the copies under stages/. A PRM goes by its reward's name, or in a search by `SCORER`."""
_PREVIOUS, _STAGES = "previous", "stages"


@dataclass
class RunFolder:
    path: Path
    _resumed: tuple[str, int] | None = field(default=None, init=False, repr=False)
    """What `resume` was given, until it takes effect."""

    @classmethod
    @contextmanager
    def begin(cls, output_dir: str | None, name: str, recipe: str, resumes_from: str = CHECKPOINTS) -> Iterator[Self]:
        """A folder that no other run has, locked, with its recipe: `output_dir`, or by default a new one under runs/.

        `resumes_from` is the pattern of the files that the command's --resume needs.
        """
        with writing(output_dir or "runs", "Set another output_dir."):
            folder = cls((Path(output_dir).expanduser() if output_dir else _new_folder(name)).resolve())
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                if folder._names():
                    raise FileExistsError
                folder.recipe.touch(exist_ok=False)  # of two runs that start together, one fails here
            except FileExistsError:
                can_resume = resumes_from and any(folder.path.glob(resumes_from))
                otherwise = ", or pass --resume to continue" if can_resume else ""
                raise UserError(f"{output_dir} is in use. Choose another output_dir{otherwise}.") from None
        try:
            with folder.locked():
                write_text(folder.recipe, recipe)
                yield folder
        finally:
            if folder._names() - {_STAGES} == {folder.recipe.name}:  # a run that left no result gives it back
                shutil.rmtree(folder.path / _STAGES, ignore_errors=True)
                (folder.path / LOCK).unlink(missing_ok=True)
                folder.recipe.unlink()

    @classmethod
    def reopen(cls, output_dir: str | None, recipe: Path) -> Self:
        """The folder of a run that is to go on."""
        if output_dir is None and recipe.name != "recipe.yaml":
            raise UserError("--resume needs the run's folder. Pass --output_dir, or run the recipe.yaml inside it.")
        if not (folder := cls(Path(output_dir or recipe.parent).expanduser().resolve())).recipe.is_file():
            raise UserError(f"{folder.path} holds no run, so there is no checkpoint. Start one, without --resume.")
        return folder

    @classmethod
    def around(cls, path: Path) -> Self | None:
        """The run that this folder is, or stands directly in."""
        folders = [cls(path.resolve()), cls(path.resolve().parent)] if path.is_dir() else []
        return next((folder for folder in folders if folder.is_run), None)

    def locked(self) -> AbstractContextManager[Any]:
        """Keeps other processes from writing here."""
        return lock(self.path / LOCK, self.path, "Go on in a copy of it.")

    def _names(self) -> set[str]:
        return {each.name for each in self.path.iterdir()} - {LOCK}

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

    def resume(self, recipe: str, update: int = 0) -> None:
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
        for name in self._names() & {METRICS, ROLLOUTS, PREDICTIONS, ANSWERS}:  # which also drops a torn last row
            scratch = staging(self.path / name)
            scratch.unlink(missing_ok=True)
            kept = (row for row in self.read(name) if row.get("update", 0) <= update and row.get("phase") != "after")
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


def write_card(folder: Path, title: str, base: str, facts: Mapping[str, object], usage: str, limits: str) -> None:
    """In the Hub's format. Empty facts are left out. `usage` is Python, in which FOLDER stands for the folder."""
    is_adapter = (folder / "adapter_config.json").is_file()
    library = "peft" if is_adapter else "transformers" if (folder / "config.json").is_file() else "rlprm"
    metadata = {"library_name": library, "tags": ["rlprm"]}
    rows = {"Base model": shareable(base), **facts, "Made with": f"rlprm {version('rlprm')}"}
    sections = [
        f"---\n{dump_yaml(metadata | ({'base_model': base} if shareable(base) == base and '/' in base else {}))}---",
        f"# {title}",
        "\n".join(
            f"- {markdown_literal(name)}: {markdown_literal(str(value))}" for name, value in rows.items() if value
        ),
        f"## Use\n\n```python\n{usage}\n```",
        f"## Limits\n\n{limits}",
    ]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")
    (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, which only a checkpoint has a use for


def shareable(source: str) -> str:
    """A hub name; or the last part of a path, since the rest tells of its owner's machine."""
    return Path(source).name if Path(source).is_absolute() or Path(source).exists() else source
