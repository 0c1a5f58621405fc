"""Files as a question's context: those that a row names, and those that `--context` gives."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self
from unicodedata import normalize

from rlprm.errors import UserError, naming, suggest
from rlprm.files.tables import TABLES, read_grids
from rlprm.files.text import HIDDEN, files_in
from rlprm.knowledge.contexts import FILE_CHARS, EvidenceSettings, split_context, with_excerpt
from rlprm.knowledge.report_files import DOCUMENTS, is_file_name, report_text
from rlprm.knowledge.retrieval import Index
from rlprm.tasks.readers.plain import has_headings, normalise
from rlprm.types import Passage, Problem, Query, Reference

logger = logging.getLogger(__name__)

_FILE_HEADING = re.compile(
    r"(?:(?:source|annual|pdf)_?)?(?:(?:document|doc|report|filing|attachment|pdf|file)s?_?)+(?:name|path|id)?"
)
_VAGUE_HEADINGS = ("source", "path")  # these as often say where a question came from, so only PDFs count
_LONGEST_NAME = 255
_NEARBY = 2  # levels of folders that are searched beside a dataset, which may lie in a home folder
_REMEDY = (
    "To look in another folder, set `documents` (--documents on the command line). "
    "If no column names files, set `columns.document` to null."
)
_PATH = re.compile(r"\S+\.[A-Za-z]{2,5}|[~.]{0,2}/[^\W\d]\S*|\S*[^\W\d]/|[^\W\d][\w.-]{2,}(?:/[\w.-]+)+")
_MOST_FILES = 3
_NEARLY_BEST = 0.75  # of the best file's score


def with_reports(rows: Sequence[tuple[str, Problem]], source: str, documents: str | None) -> list[Problem]:
    """`rows` are places and their problems. A problem that names a file gets all of its text as the context."""
    problems = [problem for _, problem in rows]
    files = _ReportFiles(Path(source).expanduser(), documents)
    read = cache(files.read)
    is_file = cache(lambda name: is_file_name(name) or bool(files.matches(name)))
    columns = _file_columns(problems)
    with_files = [heading for heading, names in columns.items() if any(map(is_file, names.values()))]
    # A missing file is reported only if no other column has one for the row.
    names: dict[int, list[str]] = {row: [name] for row, name in _named_contexts(problems, is_file).items()}
    for heading in with_files or (columns if documents else ()):
        for row, name in columns[heading].items():
            names.setdefault(row, []).append(name)
    for row, own in sorted(names.items()):
        name = own[0] if len(own) == 1 else next(filter(files.matches, own), own[0])
        where, problem = rows[row]
        with naming(where, _REMEDY):
            file, text = read(name)
        others = problem.columns if problem.query.document else {**problem.columns, "document": name}
        problems[row] = replace(problem, query=replace(problem.query, context=text), columns=others, file=file)

    bare = [row for row, problem in enumerate(problems) if not problem.query.context]
    if bare and (names or any(columns.values())):
        logger.warning(
            "%s names no file that is found, so it is asked with no report; %d rows are like it. Set `documents` to "
            "the files' folder, or `columns.context` to a column that holds the text.",
            *(rows[bare[0]][0], len(bare)),
        )
    return problems


def _named_contexts(problems: Sequence[Problem], is_file: Callable[[str], bool]) -> dict[int, str]:
    """The contexts that are files' names. Where some are, a single word is taken for a mistyped one."""
    contexts = ((row, problem.query.context.strip()) for row, problem in enumerate(problems))
    short = {row: text for row, text in contexts if 0 < len(text) <= _LONGEST_NAME and "\n" not in text}
    has_files = any(map(is_file, short.values()))
    return {row: text for row, text in short.items() if is_file(text) or (has_files and " " not in text)}


def _file_columns(problems: Sequence[Problem]) -> dict[str, dict[int, str]]:
    """The columns that may name files, `document` first, with their cells in the rows that have no context."""
    columns: dict[str, dict[int, str]] = {"document": {}}
    for row, problem in enumerate(problems):
        if problem.query.context.strip() or "prompt" in problem.columns:
            continue
        for heading, cell in problem.columns.items():
            heading, name = normalise(heading), str(cell).strip() if type(cell) in (str, int) else ""
            is_local_pdf = name.lower().endswith(".pdf") and "://" not in name
            if name and (_FILE_HEADING.fullmatch(heading) or (heading in _VAGUE_HEADINGS and is_local_pdf)):
                columns.setdefault(heading, {})[row] = name
    return columns


class _ReportFiles:
    """Finds a file by the name that a row gives it, without leaving the dataset's folder and `documents`."""

    def __init__(self, dataset: Path, documents: str | None) -> None:
        home = [dataset] if dataset.is_dir() else [dataset.parent] if dataset.is_file() else []
        candidates = [base / Path(documents).expanduser() for base in (Path(), *home)] if documents else []
        named = [folder for folder in candidates if folder.is_dir()][:1]
        if documents and not named:
            raise UserError(f"{dataset}: `documents` is '{documents}', and there is no such folder. Check the path.")
        self._dataset, self._roots = dataset.resolve(), [folder.resolve() for folder in (*named, *home)]
        self._depth = None if named else _NEARBY

    def matches(self, name: str) -> Sequence[Path]:
        """The file at that relative path; or those whose paths end so, with or without their extension."""
        paths = [root / name.replace("\\", "/") for root in self._roots]
        exact = [path.resolve() for path in paths if path.suffix.lower() in DOCUMENTS and os.path.isfile(path)]  # noqa: PTH113
        return exact[:1] or [*self._by_name.get(_key(name), ())]

    def read(self, name: str) -> tuple[Path, str]:
        if not self._roots:
            raise UserError(f"'{name}' is a file's name, and a dataset from the hub has no folder to look in.")
        if not (found := self.matches(name)):
            nearest = suggest(name, {file.name for files in self._by_name.values() for file in files} or [""])
            hint = nearest if nearest.startswith("Did") else f"It may be of these kinds: {', '.join(DOCUMENTS)}."
            raise UserError(f"there is no file '{name}' in {self._roots[0]} or its folders. {hint}")
        if not all(map(self._is_allowed, found)):
            raise UserError(f"'{name}' is hidden, or lies outside {self._roots[0]}, so it is not read.")
        if len(found) > 1:
            paths = ", ".join(os.path.relpath(file, self._roots[0]) for file in found[:5])
            raise UserError(f"'{name}' could be any of {len(found)} files: {paths}. Write more of its path.")
        file = found[0]
        grids = read_grids(file).values() if file.suffix.lower() in TABLES and file != self._dataset else ()
        if file == self._dataset or any(has_headings(cells, {}) for grid in grids for _, cells in grid.rows):
            raise UserError(f"{file} holds questions with their answers, which the policy must not see.")
        return file, report_text(file)

    def _is_allowed(self, file: Path) -> bool:
        within = (file.relative_to(root) for root in self._roots if file.is_relative_to(root))
        return any(not any(part.startswith(HIDDEN) for part in path.parts) for path in within)

    @cached_property
    def _by_name(self) -> dict[str, dict[Path, None]]:
        found: dict[str, dict[Path, None]] = defaultdict(dict)
        for root in self._roots[:1]:
            for file in files_in(root, DOCUMENTS, self._depth):
                for path in (file, file.with_suffix("")):
                    for start in range(len(root.parts) - 1, len(path.parts)):
                        found[_key("/".join(path.parts[start:]))][file.resolve()] = None
        return found


def _key(name: str) -> str:
    return normalize("NFKC", name).replace("\\", "/").removeprefix("./").casefold()


@dataclass(frozen=True)
class ContextSource:
    """It is read at once, so that a wrong path is reported before any model loads."""

    texts: dict[Path | None, str]
    """By file; text that was typed has none."""
    folder: Path | None = None

    @classmethod
    def read(cls, value: str) -> Self:
        path = Path(os.path.expanduser(value))  # noqa: PTH111  # pathlib raises on long text, and on "~5% of sales"
        if os.path.isfile(path):  # noqa: PTH113
            return cls({path: report_text(path)})
        if value.strip() and os.path.isdir(path):  # noqa: PTH112
            return cls(_read_folder(path), path)
        if is_file_name(value) or _PATH.fullmatch(value):
            raise UserError(f"--context: there is no file {value}. Check the path, which is relative to {Path.cwd()}.")
        return cls({None: value})

    def query(self, question: str, evidence: EvidenceSettings | None = None, max_chars: int | None = None) -> Query:
        """With the parts that the question needs. Those of a folder stand under the names of their files."""

        def excerpt(file: Path | None, limit: int | None) -> str:
            problem = Problem("", Query(question, self.texts[file]), Reference(""), file=file)
            return with_excerpt(problem, evidence, limit).query.context

        if self.folder is None:
            return Query(question, excerpt(next(iter(self.texts)), max_chars))
        names = {file.relative_to(self.folder).as_posix(): file for file in self.texts if file}
        chosen = _nearest(question, {name: self.texts[file] for name, file in names.items()})
        share = max((max_chars or FILE_CHARS) // len(chosen), 1)
        return Query(question, "\n\n".join(f"From {name}:\n{excerpt(names[name], share)}" for name in chosen))


def _read_folder(folder: Path) -> dict[Path | None, str]:
    texts: dict[Path | None, str] = {}
    for file in files_in(folder, DOCUMENTS):
        try:
            texts[file] = report_text(file)
        except UserError as error:
            logger.warning("%s It is left out.", error)
    if not texts:
        raise UserError(f"--context: {folder} has no text in files of these kinds: {', '.join(DOCUMENTS)}.")
    return texts


def _nearest(question: str, texts: dict[str, str]) -> list[str]:
    """Files by their best passage and by their name, which often has the company and the year."""
    passages = [Passage(name, passage.text) for name, text in texts.items() for passage in split_context(text)]
    best = dict.fromkeys(texts, 0.0)
    for passage, score in zip(passages, Index(passages).scores(question), strict=True):
        best[passage.id] = max(best[passage.id], score)
    named = Index([Passage(name, name) for name in texts]).scores(question)
    top, top_named = max(best.values()) or 1, named.max() or 1
    worth = {name: best[name] / top + score / top_named for name, score in zip(texts, named, strict=True)}
    ranked = sorted(worth, key=lambda name: -worth[name])[:_MOST_FILES]
    return [name for name in ranked if worth[name] >= _NEARLY_BEST * worth[ranked[0]]]
