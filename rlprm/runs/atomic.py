"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
