"""Files and folders that appear whole and have one writer, and the cache of folders that are built only once."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlprm.errors import UserError, writing
from rlprm.runs.machine import device_seconds

logger = logging.getLogger(__name__)

_SECONDS, ORIGIN = ".seconds", ".origin"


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


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "rlprm")
    return Path(os.environ.get("RLPRM_CACHE", default)).expanduser().resolve()


def cached(
    kind: str,
    inputs: Any,
    build: Callable[[Path], float | None],
    quiet: bool = False,
    source: Path | None = None,
    timeout: float = -1,
) -> Path:
    """The folder that `build` fills. `inputs` is JSON data holding everything that its contents depend on.

    `source` is a cached folder that it is made from, whose time counts as part of its own. So do any seconds that
    `build` returns, which other processes spent on it. `timeout` limits the wait for another builder.
    """
    folder = cache_root() / _name(kind, inputs)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Other ranks wait on the lock and not in a collective call, which would time out.
    with FileLock(folder.with_suffix(".lock"), timeout=timeout):
        if folder.is_dir():
            logger.log(logging.DEBUG if quiet else logging.INFO, "Reusing %s", folder)
        else:
            with staged(folder) as scratch:
                start = device_seconds()
                others = build(scratch) or 0
                seconds = {**(seconds_spent(source) if source else {}), kind: device_seconds() - start + others}
                write_text(folder.with_suffix(_SECONDS), json.dumps(seconds))
    return folder


def is_built(kind: str, inputs: Any) -> bool:
    """Waits while another process is building it."""
    folder = cache_root() / _name(kind, inputs)
    with FileLock(folder.with_suffix(".lock")):
        return folder.is_dir()


def copy_cached(folder: str, copy: Path) -> None:
    """A note beside the copy gives it the original's fingerprint and seconds, wherever it is moved."""
    with staged(copy) as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        origin = {"fingerprint": fingerprint(folder), "seconds": seconds_spent(folder)}
        write_text(Path(f"{copy}{ORIGIN}"), json.dumps(origin))


def is_cached(folder: str) -> bool:
    """Whether it is in the cache, or is a run's copy of a folder that was."""
    return Path(folder).is_relative_to(cache_root()) or bool(_origin(folder))


def seconds_spent(folder: str | Path) -> dict[str, float]:
    """What it took to make a cached folder, by kind of stage. Nothing is known of any other."""
    note = Path(folder).with_suffix(_SECONDS)
    if note.parent == cache_root() and note.exists():
        return json.loads(note.read_text())
    return _origin(folder).get("seconds", {})


def scratch_for(kind: str, inputs: Any) -> Path:
    """A folder for unfinished work that is worth keeping across an interruption."""
    return cache_root() / f"unfinished-{_name(kind, inputs)}"


def _name(kind: str, inputs: Any) -> str:
    return f"{kind}-{sha256(json.dumps(inputs, sort_keys=True, default=repr).encode()).hexdigest()[:16]}"


def fingerprint(model: str) -> Any:
    """Tells apart models that have stood in the same folder; a hub name is taken at its word."""
    if origin := _origin(model):
        return [origin["fingerprint"][0], *map(tuple, origin["fingerprint"][1:])]
    files = sorted(Path(model).iterdir()) if Path(model).is_dir() else []
    return [model, *((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)]


def _origin(folder: str | Path) -> dict[str, Any]:
    note = Path(f"{folder}{ORIGIN}")
    return json.loads(note.read_text()) if note.is_file() else {}
