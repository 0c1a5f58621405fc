"""Files and folders that appear whole or not at all, and have one writer."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlprm.errors import UserError, writing


def staging(path: Path) -> Path:
    """Where to build what `publish` will move to `path`."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """An empty folder to fill, which then takes the place of `path`."""
    shutil.rmtree(staging(path), ignore_errors=True)
    staging(path).mkdir(parents=True)
    yield staging(path)
    publish(path)


def publish(path: Path) -> None:
    """Move the staged folder into place, replacing any that is there."""
    flush(staging(path))
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        path.rename(old)
    staging(path).rename(path)
    shutil.rmtree(old, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    staging(path).write_text(text, encoding="utf-8")
    staging(path).replace(path)


def flush(folder: Path) -> None:
    """Wait until its files are on the disk, so that a power cut cannot leave a named folder of empty ones."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def lock(file: Path, guarded: Path, remedy: str) -> AbstractContextManager[Any]:
    """Held until the block ends or this process dies. `remedy` is for a place that cannot be written to."""
    with writing(guarded, remedy):
        try:
            return FileLock(file).acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another process is writing to {guarded}. Wait for it, or stop it.") from None
