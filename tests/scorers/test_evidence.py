import pytest

from rlprm import Search
from rlprm.knowledge.base import load_knowledge
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.remote import TraceJson
from rlprm.scorers.saved import SavedPrm
from rlprm.types import Passage, Query

DEFINITIONS = [
    Passage("percent", "Percentage: a share of 100."),
    Passage("margin", "Margin = profit / sales."),
    Passage("turnover", "Turnover: what customers paid."),
    Passage("growth", "Growth = change / earlier value."),
]
REPORT = "The change of auditor was approved.\nItem | 2024 | 2023\nTurnover | 640 | 500\nStaff | 12 | 11"


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("640 - 500 = 140", "turnover"),
        ("(640 - 500) / 500 * 100 = 28", "turnover"),
        ("77 / 7 = 11.0, which is the margin", "margin"),
        ("With x = 3 the margin follows.", "margin"),
        ("Margin = turnover / growth = 6 / 3 = 2", "margin"),
        ("33 + 44 = 77", "growth"),
    ],
)
def test_a_step_finds_knowledge_by_its_words_or_its_figures(step, expected):
    retriever = Retriever(DEFINITIONS, EvidenceSettings(knowledge_for_question=0))
    assert retriever.evidence(Query("What was the growth?", REPORT), step)[0].id == expected


@pytest.mark.parametrize("named_cells", [False, True])
@pytest.mark.parametrize("step", ["640 - 500 = 140", "The change is 640 - 500 = 140", "Turnover: 640 - 500 = 140"])
def test_a_step_is_shown_the_cells_that_it_uses(step, named_cells):
    evidence = Retriever((), EvidenceSettings(named_cells=named_cells)).evidence(Query("Rise in 2024?", REPORT), step)
    assert "Turnover: 2024 = 640; 2023 = 500" in [passage.text for passage in evidence]


@pytest.fixture
def folder(tmp_path):
    reports = tmp_path / "knowledge" / "reports"
    reports.mkdir(parents=True)
    (reports / "alder.txt").write_text("Revenue in 2024 was 640.\n\nCosts were 71, up from 55.")
    (reports / "birch.txt").write_text("Birch plc annual report\n\nIn 2024 the group had a revenue of 330.")
    (reports / "birch_bank 2024.md").write_text("Revenue in 2024 was 910.")
    (reports.parent / "terms.jsonl").write_text('{"id": "margin", "text": "Margin = profit / sales."}')
    return reports.parent


def sources(knowledge, query, step):
    return {passage.id.partition(":")[0] for passage in Retriever(knowledge, EvidenceSettings()).evidence(query, step)}


@pytest.mark.parametrize(
    ("document", "file"),
    [
        *((name, "birch.txt") for name in ("reports/birch.txt", "birch.pdf", "Birch", "C:\\data\\reports\\birch.txt")),
        ("Birch Bank", "birch_bank 2024.md"),
    ],
)
def test_a_problems_document_limits_retrieval(folder, document, file):
    query = Query("What was the revenue?", document=document)
    assert sources(load_knowledge(folder), query, "Revenue in 2024 = 640") == {f"reports/{file}"}


@pytest.mark.parametrize("step", ["Revenue in 2024 = 640", "640 - 55 = 585"])
def test_the_company_that_a_question_names_outranks_a_year_and_anothers_figures(folder, step):
    (folder / "reports" / "birch_bank 2024.md").rename(folder / "reports" / "cedar 2024.md")
    assert sources(load_knowledge(folder), Query("What was Birch's revenue in 2024?"), step) == {"reports/birch.txt"}


def test_a_document_that_the_knowledge_base_lacks_limits_nothing(folder):
    assert "reports/alder.txt" in sources(load_knowledge(folder), Query("Costs?", document="cedar.txt"), "")


def test_the_limit_spares_definitions_and_holds_for_a_saved_prm_its_server_and_the_search_tool(folder, tmp_path):
    saved = SavedPrm(tmp_path, "encoder", {})
    saved.write(load_knowledge(folder))
    query = TraceJson(question="Revenue?", document="birch.txt", steps=[]).trace().query
    assert sources(saved.knowledge(), query, "Margin = 33 / 330 = 0.1") == {"margin", "reports/birch.txt"}
    assert "640" not in Search(folder).call(query, {"query": "revenue 640"})


def test_passages_carry_their_title_so_that_a_question_finds_its_company(folder):
    (folder / "reports" / "birch_bank 2024.md").unlink()
    retriever = Retriever(load_knowledge(folder), EvidenceSettings())
    (passage,) = retriever.evidence(Query("What was Birch's revenue in 2024?"), "Revenue in 2024 = 640")
    assert passage.text == "In 2024 the group had a revenue of 330. (reports/birch, Birch plc annual report)"
    assert retriever.evidence(Query("Why?"), "Change = 71 - 55 = 16")[0].text.endswith("from 55. (reports/alder)")


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("(640 - 500) / 500 = 0.28", "640 is Turnover, 2024. 500 is Turnover, 2023."),
        ("140 / 12.0 = 11.7", "140 is Rise. 12 is the result of step 2 or Staff, 2024."),
        ("3 * 77 = 231", "3 is in the question. 77 has no source."),
        ("Each = rise / staff = 140 / 12 = 11.7", "140 is Rise. 12 is Staff, 2024."),
        ("Each = rise / staff = 640 / 11 = 58", "640 has no source that the step names: it is Turnover, 2024. 11 is S"),
        ("Staff = rise + hires = 140 + 11 = 151", "140 is Rise. 11 has no source that the step names"),
        ("Step 2: (641 - 500) / 500 * 100 = 141 / 5 = 28.2%", "641 has no source. 500 is Turnover, 2023. 100 is a con"),
        ("Turnover in 2024 = 500", "500 is Turnover, 2023."),
        ("Half = rise / 2 = 140 / 2 = 70", "140 is Rise. 2 is a constant."),
        ("Net rise = 128\nx = net rise / staff = 140 / 12 = 9", "128 has no source. 140 has no source that the step n"),
        ("0.03 * 500 = 15", "0.03 is in the question."),
        ("Answer: 140", None),
    ],
)
def test_each_operand_is_traced_to_its_cell_or_step(step, said):
    earlier = ["Rise = 640 - 500 = 140", "6 + 6 = 12"]
    found = Retriever((), EvidenceSettings(operands=True, report=0)).evidence(Query("Over 3%?", REPORT), step, earlier)
    assert found[0].text.startswith(f"Operands: {said}") if said else not found
