"""What `--context` gives: a report's text, a file of it, or a folder of files."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlprm.errors import UserError
from rlprm.files.text import files_in
from rlprm.knowledge.contexts import FILE_CHARS, EvidenceSettings, split_context, with_excerpt
from rlprm.knowledge.report_files import DOCUMENTS, is_file_name, report_text
from rlprm.knowledge.retrieval import Index
from rlprm.types import Passage, Problem, Query, Reference

logger = logging.getLogger(__name__)

_PATH = re.compile(r"\S+\.[A-Za-z]{2,5}|[~.]{0,2}/[^\W\d]\S*|\S*[^\W\d]/|[^\W\d][\w.-]{2,}(?:/[\w.-]+)+")
_MOST_FILES = 3
_NEARLY_BEST = 0.75  # of the best file's score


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
