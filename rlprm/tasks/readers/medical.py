"""MedQA and PubMedQA."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.tasks.readers.plain import problem_from_row
from rlprm.tasks.readers.values import as_list, as_text
from rlprm.types import Problem, Query, Reference


def read_medqa(record: Record, default_id: str) -> Problem:
    """The gold answer is the option's letter."""
    letter = as_text(record.fields["answer_idx"], "answer_idx", record.where)
    problem = problem_from_row(record.fields | {"answer": letter}, record.where, default_id=default_id)
    if letter not in problem.query.options:
        raise UserError(f"{record.where}: 'answer_idx' is {letter}, and there is no such option. Give its letter.")
    # Some options end in a stray line break and quote.
    options = {key: text.removesuffix('\n"').strip() for key, text in problem.query.options.items()}
    return replace(problem, query=replace(problem.query, options=options))


def is_pubmedqa(fields: dict[str, Any]) -> bool:
    return bool(fields) and all(isinstance(each, dict) and "CONTEXTS" in each for each in fields.values())


def read_pubmedqa(record: Record) -> Iterator[Problem]:
    """One object, by PubMed id. The abstract's conclusion gives the answer away, and is left out."""
    for pubmed_id, fields in record.fields.items():
        where = f"{record.where}, abstract {pubmed_id}"
        question = as_text(fields.get("QUESTION"), "QUESTION", where)
        context = "\n".join(as_list(fields["CONTEXTS"], "CONTEXTS", where, of=str))
        answer = as_text(fields.get("final_decision"), "final_decision", where)
        yield Problem(pubmed_id, Query(f"{question} Answer yes, no or maybe.", context), Reference(answer))
