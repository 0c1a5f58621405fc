"""The published formats of TAT-QA, MedQA, PubMedQA, MuSiQue, HotpotQA and GSM8K."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rlprm.arithmetic import THOUSANDS_COMMA
from rlprm.errors import UserError, suggest
from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.readers.columns import as_list, as_mapping, as_text, is_blank
from rlprm.tasks.readers.derivations import derivation_steps
from rlprm.tasks.readers.plain import problem_from_row
from rlprm.types import GoldCall, Problem, Query, Reference

_SCALE_SUFFIXES = {"": "", "percent": "%", "thousand": " thousand", "million": " million", "billion": " billion"}
_BARE_NUMBER = re.compile(r"(?:[A-Z]{0,3}[^\w%])*(?:[A-Z]{3})?\d[\d,. ]*\)?")
_FINAL_LINE = re.compile(r"(?:^|\s)####\s*(\S.*)\Z")
_CALCULATOR_MARK = re.compile(r"<<([^<>]*)>>")


def read_tatqa(record: Record, default_id: str) -> Iterator[Problem]:
    """A record is a table with its paragraphs and several questions."""
    fields, where = record.fields, record.where
    table = as_mapping(fields.get("table"), "table", where)
    paragraphs = as_list(fields["paragraphs"], "paragraphs", where, of=dict)
    if not all(isinstance(paragraph.get("text"), str) for paragraph in paragraphs):
        raise UserError(f"{where}: a paragraph has no 'text'. Add it as a string, or remove the paragraph.")
    prose = (" ".join(paragraph["text"].split()) for paragraph in paragraphs)
    rows = as_list(table.get("table"), "table.table", where, of=list)
    context = "\n".join(filter(None, [*prose, format_table(rows)]))

    questions = as_list(fields["questions"], "questions", where, of=dict)
    if not questions:
        raise UserError(f"{where}: 'questions' is empty. Add a question, or remove the record.")
    for number, question in enumerate(questions, start=1):
        question_where = f"{where}, question {number}"
        yield Problem(
            id=as_text(question.get("uid") or f"{default_id}-{number}", "uid", question_where),
            query=Query(as_text(question.get("question"), "question", question_where), context),
            reference=_tatqa_reference(question, question_where),
            columns={"document": table.get("uid") or default_id, "answer_type": question.get("answer_type")},
        )


def _tatqa_reference(question: Mapping[str, Any], where: str) -> Reference:
    scale = str(question.get("scale") or "")
    if scale not in _SCALE_SUFFIXES:
        raise UserError(f"{where}: unknown scale '{scale}'. {suggest(scale, filter(None, _SCALE_SUFFIXES))}")
    answer = question.get("answer")
    # The published files have the odd empty span beside real ones.
    written = [span for span in answer if not is_blank(span)] if isinstance(answer, list) else []
    spans = [as_text(span, "answer", where) for span in written or [answer]]
    # A span such as "$3 million" or "8%" already says what it is.
    scaled = tuple(span + _SCALE_SUFFIXES[scale] if _BARE_NUMBER.fullmatch(span) else span for span in spans)
    if len(scaled) > 1 or question.get("answer_type") != "arithmetic":
        return Reference(scaled if len(scaled) > 1 else scaled[0])
    steps = derivation_steps(str(question.get("derivation", "")), spans[0], is_percent=scale == "percent")
    # Golds are rounded to two decimals, which can leave little of a small one: 0.03 for 0.03158.
    unrounded = steps[-1].rpartition(" = ")[2] if steps else spans[0]
    return Reference(scaled[0], steps, aliases=(unrounded + _SCALE_SUFFIXES[scale],) if unrounded != spans[0] else ())


def read_medqa(record: Record, default_id: str) -> Problem:
    """The gold answer is the option's letter."""
    letter = as_text(record.fields["answer_idx"], "answer_idx", record.where)
    problem = problem_from_row(record.fields | {"answer": letter}, record.where, default_id=default_id)
    if letter not in problem.query.options:
        raise UserError(f"{record.where}: 'answer_idx' is {letter}, and there is no such option. Give its letter.")
    # Some options end in a stray line break and quote.
    options = {key: text.removesuffix('\n"').strip() for key, text in problem.query.options.items()}
    return replace(problem, query=replace(problem.query, options=options))


def read_pubmedqa(record: Record) -> Iterator[Problem]:
    """One object, by PubMed id. The abstract's conclusion gives the answer away, and is left out."""
    for pubmed_id, fields in record.fields.items():
        where = f"{record.where}, abstract {pubmed_id}"
        question = as_text(fields.get("QUESTION"), "QUESTION", where)
        context = "\n".join(as_list(fields["CONTEXTS"], "CONTEXTS", where, of=str))
        answer = as_text(fields.get("final_decision"), "final_decision", where)
        yield Problem(pubmed_id, Query(f"{question} Answer yes, no or maybe.", context), Reference(answer))


def read_musique(record: Record, default_id: str) -> Problem:
    """Each hop is a gold step, and a search whose output must hold the hop's answer."""
    fields, where = record.fields, record.where
    if fields.get("answerable") is False:
        raise UserError(f"{where}: the question is marked unanswerable. Use MuSiQue-Ans, not MuSiQue-Full.")
    passages = [
        _passage(paragraph.get("title"), as_text(paragraph.get("paragraph_text"), "paragraph_text", where))
        for paragraph in as_list(fields["paragraphs"], "paragraphs", where, of=dict)
    ]
    calls: list[GoldCall] = []
    for hop in as_list(fields["question_decomposition"], "question_decomposition", where, of=dict):
        asked = _with_earlier_answers(as_text(hop.get("question"), "question", where), calls)
        calls.append(GoldCall("search", asked, as_text(hop.get("answer"), "answer", where), step=len(calls)))
    aliases = as_list(fields.get("answer_aliases") or [], "answer_aliases", where, of=str)
    reference = Reference(
        as_text(fields.get("answer"), "answer", where),
        steps=tuple(f"{call.argument}: {call.result}" for call in calls),
        aliases=tuple(alias.strip() for alias in aliases if not is_blank(alias)),
        calls=tuple(calls),
    )
    return _problem(record, default_id, passages, reference, {"hops": len(calls)})


def read_hotpotqa(record: Record, default_id: str) -> Problem:
    """Each supporting article is a gold step, and a search for its title whose output must start as it does."""
    fields, where = record.fields, record.where
    articles = {
        str(title): as_list(sentences, "context", where, of=str)
        for title, sentences in _pairs(record, "context", "sentences")
    }
    titles = {title.strip().casefold(): title for title in articles}
    facts: dict[str, str] = {}
    for named, number in _pairs(record, "supporting_facts", "sent_id"):
        if (title := titles.get(str(named).strip().casefold())) is None:
            facts.clear()  # as in the fullwiki files; half a derivation would teach the policy to guess
            break
        if str(number).isdecimal() and int(number) < len(articles[title]):  # a few published facts point at nothing
            facts.setdefault(title, " ".join(articles[title][int(number)].split()))
    passages = {title: _passage(title, " ".join(sentences)) for title, sentences in articles.items()}
    openings = {title: " ".join(passages[title].split()[:12]) for title in facts}
    calls = tuple(GoldCall("search", title, openings[title], step) for step, title in enumerate(facts))
    reference = Reference(as_text(fields.get("answer"), "answer", where), steps=tuple(facts.values()), calls=calls)
    columns = {key: fields[key] for key in ("type", "level") if key in fields}
    return _problem(record, default_id, list(passages.values()), reference, columns)


def _problem(record: Record, default_id: str, passages: list[str], reference: Reference, columns: Any) -> Problem:
    fields, where = record.fields, record.where
    query = Query(as_text(fields.get("question"), "question", where), "\n".join(passages))
    return Problem(as_text(fields.get("id") or fields.get("_id") or default_id, "id", where), query, reference, columns)


def _pairs(record: Record, key: str, second: str) -> list[Any]:
    """The published files list pairs; the copy on the Hugging Face Hub has two columns."""
    value = record.fields[key]
    if isinstance(value, dict):
        columns = [as_list(value.get(name), f"{key}.{name}", record.where) for name in ("title", second)]
        value = [list(pair) for pair in zip(*columns, strict=False)]
    if any(len(pair) != 2 for pair in as_list(value, key, record.where, of=list)):
        raise UserError(f"{record.where}: '{key}' must list pairs that start with a title, as HotpotQA's files do.")
    return value


def _passage(title: Any, text: str) -> str:
    """Without the bars that would make it a table's row."""
    return " ".join((f"{title}: {text}" if title else text).replace("|", "/").split())


def _with_earlier_answers(question: str, calls: list[GoldCall]) -> str:
    """MuSiQue writes "#1" for the first hop's answer, and some hops as "entity >> relation"."""
    answers = {f"#{number}": call.result for number, call in enumerate(calls, start=1)}
    filled = re.sub(r"#\d+", lambda mark: answers.get(mark[0], mark[0]), question)
    return " ".join(filled.replace(">>", " ").rstrip("? ").split())


def unpack_solution(problem: Problem) -> Problem:
    """Splits a GSM8K answer, which ends in "#### 42", into steps, calls and a value. Other problems are unchanged."""
    solution = problem.reference.answer
    if not isinstance(solution, str) or not (final := _FINAL_LINE.search(solution)):
        return problem
    reference = replace(problem.reference, answer=THOUSANDS_COMMA.sub("", final[1]))
    if not reference.steps:
        lines = [line for line in solution[: final.start()].split("\n") if _CALCULATOR_MARK.sub("", line).strip()]
        marks = [(mark.rpartition("="), n) for n, line in enumerate(lines) for mark in _CALCULATOR_MARK.findall(line)]
        calls = (GoldCall("calculator", left, right, n) for (left, _, right), n in marks if left and left != right)
        steps = (_CALCULATOR_MARK.sub("", line).strip() for line in lines)
        reference = replace(reference, steps=tuple(steps), calls=reference.calls or tuple(calls))
    return replace(problem, reference=reference)
