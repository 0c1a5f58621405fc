"""MuSiQue and HotpotQA. A problem's context has a passage a line, each after its title."""

import re
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.tasks.readers.values import as_list, as_text, is_blank
from rlprm.types import GoldCall, Problem, Query, Reference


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
    reference = Reference(
        as_text(fields.get("answer"), "answer", where),
        steps=tuple(facts.values()),
        calls=tuple(GoldCall("search", title, _opening(passages[title]), step) for step, title in enumerate(facts)),
    )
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


def _opening(passage: str) -> str:
    return " ".join(passage.split()[:12])


def _with_earlier_answers(question: str, calls: list[GoldCall]) -> str:
    """MuSiQue writes "#1" for the first hop's answer, and some hops as "entity >> relation"."""
    answers = {f"#{number}": call.result for number, call in enumerate(calls, start=1)}
    filled = re.sub(r"#\d+", lambda mark: answers.get(mark[0], mark[0]), question)
    return " ".join(filled.replace(">>", " ").rstrip("? ").split())
