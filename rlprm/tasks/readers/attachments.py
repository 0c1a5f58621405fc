"""Rows that name the file in which their report is."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.shelf import Shelf
from rlprm.files.tables import TABLES, read_grids
from rlprm.knowledge.report_files import READERS, is_file_name, report_text
from rlprm.tasks.readers.columns import Role, has_headings, normalise
from rlprm.tasks.readers.sources import Reading
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_DOCUMENT: Role = "document"
_FILE_HEADING = re.compile(
    r"(?:(?:source|annual|pdf)_?)?(?:(?:document|doc|report|filing|attachment|pdf|file)s?_?)+(?:name|path|id)?"
)
_VAGUE_HEADINGS = ("source", "path")  # these as often say where a question came from, so only PDFs count
_LONGEST_NAME = 255
_REMEDY = (
    "To look in another folder, set `documents` (--documents on the command line). "
    "If no column names files, set `columns.document` to null."
)


def with_reports(rows: Sequence[tuple[str, Problem]], source: str, reading: Reading) -> list[Problem]:
    """Each problem is given after its place. One that names a file comes back with all its text as the context."""
    problems = [problem for _, problem in rows]
    if reading.columns.get(_DOCUMENT, "") is None:
        return problems
    shelf = _shelf(Path(source).expanduser(), reading.documents)
    find = cache(lambda name: _report(shelf.find(name), source))
    is_file = cache(lambda name: is_file_name(name) or bool(shelf.matches(name)))
    columns = _file_columns(problems)
    naming = [heading for heading, names in columns.items() if any(map(is_file, names.values()))]
    # A missing file is reported only if no other column has one for the row.
    names: dict[int, list[str]] = {row: [name] for row, name in _named_contexts(problems, is_file).items()}
    for heading in naming or (columns if reading.documents else ()):
        for row, name in columns[heading].items():
            names.setdefault(row, []).append(name)
    for row, own in sorted(names.items()):
        name = own[0] if len(own) == 1 else next(filter(shelf.matches, own), own[0])
        try:
            problems[row] = _attached(problems[row], name, *find(name))
        except UserError as error:
            raise UserError(f"{rows[row][0]}: {error} {_REMEDY}") from None

    bare = [row for row, problem in enumerate(problems) if not problem.query.context]
    if bare and (names or any(columns.values())):
        logger.warning(
            "%s names no file that is found, so it is asked with no report; %d rows are like it. Set `documents` to "
            "the files' folder, or `columns.context` to a column that holds the text.",
            *(rows[bare[0]][0], len(bare)),
        )
    return problems


def _shelf(dataset: Path, documents: str | None) -> Shelf:
    home = dataset if dataset.is_dir() else dataset.parent if dataset.is_file() else None
    named = [base / Path(documents).expanduser() for base in (Path(), home) if base] if documents else []
    if named and not any(folder.is_dir() for folder in named):
        raise UserError(f"{dataset}: `documents` is '{documents}', and there is no such folder. Check the path.")
    return Shelf(home, next(filter(Path.is_dir, named), None), [*READERS])


def _named_contexts(problems: Sequence[Problem], is_file: Callable[[str], bool]) -> dict[int, str]:
    """Among files' names, a single word is a mistyped one; a sentence is the row's own text."""
    contexts = ((row, problem.query.context.strip()) for row, problem in enumerate(problems))
    short = {row: text for row, text in contexts if 0 < len(text) <= _LONGEST_NAME and "\n" not in text}
    has_files = any(map(is_file, short.values()))
    return {row: text for row, text in short.items() if is_file(text) or (has_files and " " not in text)}


def _file_columns(problems: Sequence[Problem]) -> dict[str, dict[int, str]]:
    """Those that may name files, `document` first, each with its cells in the rows that have no text of their own."""
    columns: dict[str, dict[int, str]] = {_DOCUMENT: {}}
    for row, problem in enumerate(problems):
        if problem.query.context.strip() or "prompt" in problem.columns:
            continue
        for heading, cell in problem.columns.items():
            heading, name = normalise(heading), str(cell).strip() if type(cell) in (str, int) else ""
            if name and (_FILE_HEADING.fullmatch(heading) or (heading in _VAGUE_HEADINGS and _is_local_pdf(name))):
                columns.setdefault(heading, {})[row] = name
    return columns


def _is_local_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf") and "://" not in name


def _report(file: Path, source: str) -> tuple[Path, str]:
    if file == Path(source).expanduser().resolve() or _holds_answers(file):
        raise UserError(f"{file} holds questions with their answers, which the policy must not see.")
    return file, report_text(file)


def _holds_answers(file: Path) -> bool:
    grids = read_grids(file).values() if file.suffix.lower() in TABLES else ()
    return any(has_headings(cells, {}) for grid in grids for _, cells in grid.rows)


def _attached(problem: Problem, name: str, file: Path, text: str) -> Problem:
    columns = problem.columns if problem.query.document else {**problem.columns, _DOCUMENT: name}
    return replace(problem, query=replace(problem.query, context=text), columns=columns, file=file)
