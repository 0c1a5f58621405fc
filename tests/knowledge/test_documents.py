import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from rlprm.errors import UserError
from rlprm.knowledge import base, retrieval
from rlprm.knowledge.base import CHUNK_CHARACTERS, chunk, load_knowledge
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.types import Passage, Query


def write_pdf(file, *pages):
    with PdfPages(file) as pdf:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pdf.savefig(figure)


def test_a_folder_of_every_kind(tmp_path, caplog):
    (tmp_path / "a.md").write_text(
        "# Ratios\n## Quick\nIt leaves\nout stock.\n\n| Item | 2023 |\n|---|---|\n| Cash | 8 |\n"
    )
    (tmp_path / "a.txt").write_bytes("Caf\xe9 sales rose.\r\n\r\nCosts fell.".encode("utf-8-sig"))
    (tmp_path / "b.html").write_text(
        "<style>p{}</style><h1>Debt</h1><!-- no --><p>Net <b>debt</b>\n &amp; cash</p><script>x()</script>"
        "<table><tr><th>Item<th>2023<tr><td>Loans<td>5</table>"
    )
    (tmp_path / "c.csv").write_text('Glossary\n\nTerm;Meaning\nEBIT;"Profit; before tax"\n')
    (tmp_path / "d.tsv").write_text("Title\tText\nYield\tIncome over price, a year.\n")
    write_pdf(tmp_path / "e.pdf", "Assets less debts is equity.", "")
    (tmp_path / "f.docx").write_bytes(b"PK")
    assert {passage.id: passage.text for passage in load_knowledge(tmp_path)} == {
        "a.md:1": "Quick: Ratios: It leaves out stock. (a)",
        "a.md:2": "Quick: Ratios: Cash: 2023 = 8. (a)",
        "a.txt:1": "Café sales rose. (a)",
        "a.txt:2": "Costs fell. (a)",
        "b.html:1": "Debt: Net debt & cash. (b)",
        "b.html:2": "Debt: Loans: 2023 = 5. (b)",
        "c.csv:1": "EBIT: Meaning = Profit; before tax; Glossary. (c)",
        "d.tsv:1": "Yield: Income over price, a year.",
        "e.pdf:p1.1": "Assets less debts is equity. (e)",
    }
    assert "f.docx" in caplog.text and "no text on page 2" in caplog.text


@given(
    st.lists(st.sampled_from(["Alpha.", "beta", "Gamma " * 70, "\n", "\n\n", "\n# Head\n", "\n## Sub\n"]), max_size=12)
)
def test_chunks_are_short_and_lose_no_word(parts):
    text = " ".join(parts)
    chunks = list(chunk(text))
    for word in ("Alpha", "beta", "Gamma"):
        assert "".join(chunks).count(word) == text.count(word)
    assert all(word in "".join(chunks) for word in ("Head", "Sub") if word in text)
    assert all(len(each) < CHUNK_CHARACTERS + 80 for each in chunks)


def test_documents_are_read_once_and_again_when_they_change(tmp_path, monkeypatch):
    (tmp_path / "notes.md").write_text("A is 1.")
    first = load_knowledge(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(base, "_read", None)
        assert load_knowledge(tmp_path) == first
    (tmp_path / "notes.md").write_text("A is 2.")
    assert [passage.text for passage in load_knowledge(tmp_path)] == ["A is 2."]


def test_a_large_index_is_built_once(monkeypatch):
    passages = [Passage(str(n), f"entry {n} of kind {n % 7}") for n in range(2000)]
    first = retrieval.Index(passages).search("entry 1234", 2)
    monkeypatch.setattr(retrieval.Index, "_build", None)
    assert retrieval.Index(passages).search("entry 1234", 2) == first and first[0].id == "1234"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", "not a PDF", "cannot be read as a PDF"),
        ("a.pdf", None, "may be a scan"),
        ("a.csv", "term,text\nA,one, two", "line 2: there are 3 cells"),
        ("a.csv", 'term,text\nA,"open', "not valid CSV"),
    ],
)
def test_an_unreadable_document_is_named(tmp_path, name, content, message):
    write_pdf(tmp_path / name, "") if content is None else (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_knowledge(tmp_path)


def test_medquad_answers_are_chunked_under_their_focus(tmp_path):
    pairs = [{"Question": "What?", "Answer": "It itches.   It passes."}] * 2 + [{"Answer": None}]
    (tmp_path / "skin.jsonl").write_text(json.dumps({"id": "1", "Focus": "Rash", "QAPairs": pairs}))
    assert load_knowledge(tmp_path) == [Passage("skin:1.1", "Rash: It itches. It passes.")]


def test_the_medquad_corpus(public_data):
    passages = load_knowledge(public_data / "medquad")
    assert len(passages) > 5000 and "Gout" in retrieval.Index(passages).search("gout uric acid", 1)[0].text


@pytest.mark.slow
def test_dense_retrieval_finds_a_paraphrase_and_hybrid_heeds_shared_words_too():
    texts = ["Hypertension means raised arterial tension.", "Form ZQ417 is filed each year.", "Bonds pay a coupon."]
    knowledge = [Passage(str(number), text) for number, text in enumerate(texts)]

    def found(retrieval, question):
        retriever = Retriever(knowledge, EvidenceSettings(retrieval=retrieval, knowledge_for_step=0))
        return [passage.id for passage in retriever.evidence(Query(question), "")]

    assert [found(kind, "high blood pressure") for kind in ("bm25", "dense", "hybrid")] == [[], ["0"], ["0"]]
    assert [found(kind, "interest that lenders receive each year") for kind in ("dense", "hybrid")] == [["2"], ["1"]]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.md",
            "## Aspirin\n### Dose\nLow.\n### Risks\nBleeding.\n## Empty",
            ["Dose: Aspirin: Low.", "Risks: Aspirin: Bleeding.", "Empty"],
        ),
        ("a.html", "<p>50 x 10<sup>9</sup>/L", ["50 x 10^9/L"]),
        (
            "a.html",
            "<table><tr><th>Drug<th colspan=2>Dose<tr><td rowspan=2>A<td>1<td>2<tr><td>3<td>4</table>",
            ["A: Dose = 1; Dose = 2", "A: Dose = 3; Dose = 4"],
        ),
        ("a.csv", "text\nSales.\nROE; high is good.\nMargin.", ["Sales.", "ROE; high is good.", "Margin."]),
        ("a.csv", ",2022\nSales,100\nCost,60", ["Sales: 2022 = 100", "Cost: 2022 = 60"]),
    ],
)
def test_structure_is_kept(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert [passage.text for passage in load_knowledge(tmp_path)] == texts


def test_json_lines_open_whatever_lies_beside_them(tmp_path, caplog):
    (tmp_path / "kb.jsonl").write_text('{"id": "1", "text": "Cash."}')
    for name in ("kb.csv", "a_source.csv", "scan.pdf"):
        (tmp_path / name).write_text("id,text\n1,Cash.")
    assert load_knowledge(tmp_path) == [Passage("1", "Cash.")] and caplog.text.count("It is left out") == 2
