"""Finding a file by the name that a dataset gives it, without leaving the folders that the user chose."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

from rlprm.errors import UserError, suggest

_NEARBY = 2  # levels of folders beside a dataset, which may lie in a home folder


class Shelf:
    """The files in a named folder, or else those near a dataset, whose own folder is `home`."""

    def __init__(self, home: Path | None, named: Path | None, suffixes: Collection[str]) -> None:
        self._roots = [folder.resolve() for folder in (named, home) if folder]
        self._depth = None if named else _NEARBY
        self._suffixes = suffixes

    def matches(self, name: str) -> Sequence[Path]:
        """The file at that relative path; or those whose paths end so, with or without their extension."""
        paths = [root / name.replace("\\", "/") for root in self._roots]
        exact = [path.resolve() for path in paths if path.suffix.lower() in self._suffixes and os.path.isfile(path)]  # noqa: PTH113
        return exact[:1] or self._by_name.get(_key(name), [])

    def find(self, name: str) -> Path:
        if not self._roots:
            raise UserError(f"'{name}' is a file's name, and a dataset from the hub has no folder to look in.")
        found = self.matches(name)
        if not found:
            nearest = suggest(name, {file.name for files in self._by_name.values() for file in files} or [""])
            hint = nearest if nearest.startswith("Did") else f"It may be of these kinds: {', '.join(self._suffixes)}."
            raise UserError(f"there is no file '{name}' in {self._roots[0]} or its folders. {hint}")
        if not all(map(self._holds, found)):
            raise UserError(f"'{name}' is hidden, or lies outside {self._roots[0]}, so it is not read.")
        if len(found) > 1:
            paths = ", ".join(os.path.relpath(file, self._roots[0]) for file in found[:5])
            raise UserError(f"'{name}' could be any of {len(found)} files: {paths}. Write more of its path.")
        return found[0]

    def _holds(self, file: Path) -> bool:
        within = (file.relative_to(root) for root in self._roots if file.is_relative_to(root))
        return any(not any(map(_is_hidden, path.parts)) for path in within)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found: dict[str, dict[Path, None]] = defaultdict(dict)
        for root in self._roots[:1]:
            for file in files_in(root, self._suffixes, self._depth):
                for path in (file, file.with_suffix("")):
                    for start in range(len(root.parts) - 1, len(path.parts)):
                        found[_key("/".join(path.parts[start:]))][file.resolve()] = None
        return {name: [*files] for name, files in found.items()}


def files_in(folder: Path, suffixes: Collection[str], depth: int | None = None) -> Iterator[Path]:
    """In a fixed order, without hidden ones and the lock files of Office."""
    for parent, folders, names in os.walk(folder):
        is_deepest = len(Path(parent).parts) - len(folder.parts) == depth
        folders[:] = [] if is_deepest else sorted(name for name in folders if not _is_hidden(name))
        files = (Path(parent, name) for name in sorted(names) if not _is_hidden(name))
        yield from (file for file in files if file.suffix.lower() in suffixes and file.is_file())


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def _key(name: str) -> str:
    return normalize("NFKC", name).replace("\\", "/").removeprefix("./").casefold()
