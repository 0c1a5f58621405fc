"""TAT-QA, in which a record is a table with its paragraphs and several questions."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlprm.errors import UserError, suggest
from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.readers.tatqa_derivations import derivation_steps
from rlprm.tasks.readers.values import as_list, as_mapping, as_text, is_blank
from rlprm.types import Problem, Query, Reference

_SCALE_SUFFIXES = {"": "", "percent": "%", "thousand": " thousand", "million": " million", "billion": " billion"}
_BARE_NUMBER = re.compile(r"(?:[A-Z]{0,3}[^\w%])*(?:[A-Z]{3})?\d[\d,. ]*\)?")


def read_tatqa(record: Record, default_id: str) -> Iterator[Problem]:
    fields, where = record.fields, record.where
    table = as_mapping(fields.get("table"), "table", where)
    paragraphs = as_list(fields["paragraphs"], "paragraphs", where, of=dict)
    if not all(isinstance(paragraph.get("text"), str) for paragraph in paragraphs):
        raise UserError(f"{where}: a paragraph has no 'text'. Add it as a string, or remove the paragraph.")
    lines = [
        *(" ".join(paragraph["text"].split()) for paragraph in paragraphs),
        format_table(as_list(table.get("table"), "table.table", where, of=list)),
    ]
    context = "\n".join(filter(None, lines))

    questions = as_list(fields["questions"], "questions", where, of=dict)
    if not questions:
        raise UserError(f"{where}: 'questions' is empty. Add a question, or remove the record.")
    for number, question in enumerate(questions, start=1):
        question_where = f"{where}, question {number}"
        yield Problem(
            id=as_text(question.get("uid") or f"{default_id}-{number}", "uid", question_where),
            query=Query(as_text(question.get("question"), "question", question_where), context),
            reference=_reference(question, question_where),
            columns={"document": table.get("uid") or default_id, "answer_type": question.get("answer_type")},
        )


def _reference(question: Mapping[str, Any], where: str) -> Reference:
    scale = str(question.get("scale") or "")
    if scale not in _SCALE_SUFFIXES:
        raise UserError(f"{where}: unknown scale '{scale}'. {suggest(scale, filter(None, _SCALE_SUFFIXES))}")
    answer = question.get("answer")
    # The published files have the odd empty span beside real ones.
    written = [span for span in answer if not is_blank(span)] if isinstance(answer, list) else []
    spans = [as_text(span, "answer", where) for span in written or [answer]]
    # A span such as "$3 million" or "8%" already says what it is.
    scaled = tuple(span + _SCALE_SUFFIXES[scale] if _BARE_NUMBER.fullmatch(span) else span for span in spans)
    if len(scaled) > 1:
        return Reference(scaled)
    if question.get("answer_type") != "arithmetic":
        return Reference(scaled[0])
    steps = derivation_steps(str(question.get("derivation", "")), spans[0], is_percent=scale == "percent")
    # Golds are rounded to two decimals, which can leave little of a small one: 0.03 for 0.03158.
    unrounded = steps[-1].rpartition(" = ")[2] if steps else spans[0]
    return Reference(scaled[0], steps, aliases=(unrounded + _SCALE_SUFFIXES[scale],) if unrounded != spans[0] else ())
