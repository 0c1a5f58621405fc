"""FinQA as published, with the question under `qa`, and in the flat form that has it beside the report."""

from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.readers.finqa_programs import program_steps
from rlprm.tasks.readers.finqa_text import clean_table, clean_text
from rlprm.tasks.readers.percentages import with_percent_sign
from rlprm.tasks.readers.values import as_list, as_mapping, as_text
from rlprm.types import Problem, Query, Reference


def read_finqa(record: Record, default_id: str) -> Problem:
    fields, where = record.fields, record.where
    qa = as_mapping(fields.get("qa", fields), "qa", where)
    # Where there is an executed answer, `answer` is typed by hand and often disagrees with it.
    answer_key = "exe_ans" if "qa" in fields or "exe_ans" in qa else "answer"
    answer = as_text(qa.get(answer_key), answer_key, where)
    question = clean_text(as_text(qa.get("question"), "question", where))

    table = as_list(fields["table"], "table", where, of=list)
    problem_id = as_text(fields.get("id") or default_id, "id", where)
    page, program = fields.get("filename") or page_of(problem_id), str(qa.get("program", ""))
    gold = with_percent_sign(answer, program, question, typed=str(qa.get("answer")))
    return Problem(
        id=problem_id,
        query=Query(question, report_of(record)),
        reference=Reference(gold, program_steps(program, table, answer)),
        columns={"document": page, "filing": str(page).rpartition("/")[0] or page},
    )


def report_of(record: Record) -> str:
    table = as_list(record.fields["table"], "table", record.where, of=list)
    original = as_list(record.fields.get("table_ori") or [], "table_ori", record.where, of=list)
    lines = [
        *_sentences(record, "pre_text"),
        format_table(clean_table(table, original)),
        *_sentences(record, "post_text"),
    ]
    return "\n".join(filter(None, lines))


def _sentences(record: Record, key: str) -> list[str]:
    """Without the lone full stops that pad FinQA's pages."""
    cleaned = map(clean_text, as_list(record.fields.get(key), key, record.where, of=str))
    return [sentence for sentence in cleaned if sentence != "."]


def page_of(problem_id: str) -> str:
    """Ids are a page's file name and a question's number: "TICKER/YEAR/page_7.pdf-2"."""
    return "".join(problem_id.partition(".pdf")[:2])
