"""Knowledge bases: a file, or a folder of documents."""

import json
import logging
import re
from dataclasses import astuple, replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.text import read_bytes
from rlprm.knowledge.documents import READERS, Reader, read_entries
from rlprm.runs.cache import cached
from rlprm.types import Passage

logger = logging.getLogger(__name__)

_FILE, _FORMAT = "passages.json", 2
_TITLE = re.compile(r"[^:=]{0,79}[^\s:=.!?]")
_NOTES = ("README", "LICENSE")


def load_knowledge(path: str | Path) -> list[Passage]:
    """Its passages, in a fixed order. Documents are chunked once, and again when any file's content changes."""
    path = Path(path).expanduser()
    files = _files(path)
    if all(_reader(file) is read_entries for file in files.values()):  # as quick to read as the cache is
        return _read(path, files)[0]
    if any(_reader(file) is read_entries for file in files.values()):
        others = [name for name, file in files.items() if _reader(file) is not read_entries]
        logger.warning("%s: beside its JSON Lines, %d other files are read, such as %s.", path, len(others), others[0])

    def build(folder: Path) -> None:
        passages, faults = _read(path, files)
        (folder / _FILE).write_text(json.dumps({"passages": list(map(astuple, passages)), "faults": faults}))

    contents = [(name, file.suffix, sha256(read_bytes(file)).hexdigest()) for name, file in files.items()]
    folder = cached("passages", [version("rlprm"), _FORMAT, contents], build, quiet=True)
    saved = json.loads((folder / _FILE).read_text())
    for fault in saved["faults"]:
        logger.warning("%s It is left out.", fault)
    return [Passage(*fields) for fields in saved["passages"]]


def _read(path: Path, files: dict[str, Path]) -> tuple[list[Passage], list[str]]:
    """With what is wrong with any documents that are left out."""
    passages, faults = [], []
    first_use: dict[str, str] = {}
    has_entries = any(_reader(file) is read_entries for file in files.values())
    for name, file in sorted(files.items(), key=lambda item: _reader(item[1]) is not read_entries):
        try:
            found = list(_reader(file)(file, name))
            first_use |= _new_ids(found, first_use)
        except UserError as error:
            if _reader(file) is read_entries or not has_entries:
                raise
            faults.append(str(error))  # JSON Lines open whatever lies beside them
        else:
            own = [passage for passage, _ in found]
            passages += _with_title(own, name) if len(files) > 1 else own
    if not passages:
        raise UserError(f"{path}: no entries found. Put text in files of these kinds: {', '.join(READERS)}.")
    return passages, faults


def _with_title(passages: list[Passage], name: str) -> list[Passage]:
    """So that a reader can tell whose revenue it is. It comes last, since a passage's first words are its heading."""
    first_line = [passage.text for passage in passages[:1] if _TITLE.fullmatch(passage.text)]
    title = ", ".join([Path(name).with_suffix("").as_posix(), *first_line])
    return [
        replace(each, text=f"{each.text.removesuffix('.')}. ({title})") if each.document == name else each
        for each in passages
    ]


def _new_ids(found: list[tuple[Passage, str]], taken: dict[str, str]) -> dict[str, str]:
    places: dict[str, str] = {}
    for passage, where in found:
        if first := places.get(passage.id) or taken.get(passage.id):
            raise UserError(f"{where}: the id '{passage.id}' is already used at {first}. Give each entry its own id.")
        places[passage.id] = where
    return places


def _reader(file: Path) -> Reader:
    return READERS.get(file.suffix.lower(), read_entries)


def _files(path: Path) -> dict[str, Path]:
    """Files by the name that their passages' ids carry. Hidden ones are editors' backups and the like."""
    if not path.is_dir():
        return {_name(Path(path.name)): path}
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith((".", "~$")) for part in file.parts)]
    # A folder of JSON Lines may hold notes on them, and the files that they were made from.
    if entries := {file.with_suffix("") for file in found if file.suffix.lower() == ".jsonl"}:
        asides = [file for file in found if file.stem.upper() in _NOTES or file.with_suffix("") in entries]
        found = [file for file in found if file.suffix.lower() == ".jsonl" or file not in asides]
    if unread := [file.as_posix() for file in found if file.suffix.lower() not in READERS]:
        logger.warning("%s: %d files are of no kind that can be read, such as %s.", path, len(unread), unread[0])
    return {_name(file): path / file for file in found if file.suffix.lower() in READERS}


def _name(file: Path) -> str:
    return (file if file.suffix.lower() in READERS.keys() - {".jsonl"} else file.with_suffix("")).as_posix()
