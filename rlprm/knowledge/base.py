"""Knowledge bases: a file, or a folder of documents."""

import json
import logging
from dataclasses import astuple
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.text import read_bytes
from rlprm.knowledge.documents import READERS, Reader, read_entries
from rlprm.runs.cache import cached
from rlprm.types import Passage

logger = logging.getLogger(__name__)

_FILE = "passages.json"


def load_knowledge(path: str | Path) -> list[Passage]:
    """Its passages, in a fixed order. Documents are chunked once, and again when any file's content changes."""
    path = Path(path).expanduser()
    files = _files(path)
    if all(_reader(file) is read_entries for file in files.values()):  # as quick to read as the cache is
        return _read(path, files)

    def build(folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(list(map(astuple, _read(path, files)))))

    contents = [(name, file.suffix, sha256(read_bytes(file)).hexdigest()) for name, file in files.items()]
    folder = cached("knowledge", [version("rlprm"), contents], build, quiet=True)
    return [Passage(*fields) for fields in json.loads((folder / _FILE).read_text())]


def _read(path: Path, files: dict[str, Path]) -> list[Passage]:
    passages = []
    first_use: dict[str, str] = {}
    for name, file in files.items():
        for passage, where in _reader(file)(file, name):
            if passage.id in first_use:
                raise UserError(
                    f"{where}: the id '{passage.id}' is already used at {first_use[passage.id]}. "
                    "Give each entry its own id."
                )
            first_use[passage.id] = where
            passages.append(passage)
    if not passages:
        raise UserError(f"{path}: no entries found. Put text in files of these kinds: {', '.join(READERS)}.")
    return passages


def _reader(file: Path) -> Reader:
    return READERS.get(file.suffix.lower(), read_entries)


def _files(path: Path) -> dict[str, Path]:
    """Files by the name that their passages' ids carry. Hidden ones are editors' backups and the like."""
    if not path.is_dir():
        return {_name(Path(path.name)): path}
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith((".", "~$")) for part in file.parts)]
    if any(
        file.suffix.lower() == ".jsonl" for file in found
    ):  # then these describe the entries, and are not among them
        found = [file for file in found if file.stem.upper() not in ("README", "LICENSE") or file.suffix == ".jsonl"]
    if unread := [file.as_posix() for file in found if file.suffix.lower() not in READERS]:
        logger.warning("%s: %d files are of no kind that can be read, such as %s.", path, len(unread), unread[0])
    return {_name(file): path / file for file in found if file.suffix.lower() in READERS}


def _name(file: Path) -> str:
    return (file.with_suffix("") if _reader(file) is read_entries else file).as_posix()
