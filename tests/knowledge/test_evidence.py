import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.knowledge.contexts import EvidenceSettings, select_evidence, with_excerpt
from rlprm.types import Problem, Query, Reference

REPORT = """\
The mill was founded by weavers. It paid a fine of $12,500 for noise.
 | Years ended June 30, | | |
(in millions) | 2021 | 2022 | 2023 | Change
Wool sales | $ 1,100 | $ 1,250.50 | $ 1,400.0 | 12%
Cost of wool sales | (700) | (810) | (900) | 11%
Dye | — | 4 | 5 | 25%
Total | 400 | 444.5 | 505 | 14%"""


def evidence(question, context=REPORT, passages=1, **settings):
    return select_evidence(question, context, EvidenceSettings(passages=passages, **settings))


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What were average wool sales?", "Wool sales (millions): 2023 = 1400; 2022 = 1250.5; 2021 = 1100"),
        ("How did the cost of wool sales change in 2023?", "Cost of wool sales (millions): 2023 = -900; 2022 = -810"),
        ("What is the change in dye from 2021 to 2022?", "Dye (millions): 2022 = 4; 2021 = 0"),
        ("How did dye grow in the three years to 2023?", "Dye (millions): 2023 = 5; 2022 = 4; 2021 = 0"),
        ("At this pace, what is dye in 2024?", "Dye (millions): 2023 = 5; 2022 = 4; 2021 = 0"),
        ("What was the 3 year average of dye to 2023?", "Dye (millions): 2023 = 5; 2022 = 4; 2021 = 0"),
        ("How much dye was there after 2021?", "Dye (millions): 2023 = 5; 2022 = 4; 2021 = 0"),
        ("What was average dye in 2022,2023?", "Dye (millions): 2023 = 5; 2022 = 4"),
        ("Did dye grow more in 2023 than in 2022?", "Dye (millions): 2023 = 5; 2022 = 4; 2021 = 0"),
        ("How large was the fine for noise?", "It paid a fine of $12500 for noise."),
    ],
)
def test_the_best_passage_keeps_the_figures_and_headers_that_its_question_needs(question, expected):
    assert evidence(question) == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (" | At June 30, 2022 | At June 29, 2023 (1)\nWool | 1 | 2", "Wool: 2023 = 2; 2022 = 1"),
        (" | March 31, 2023 | June 30, 2023\nWool | 1 | 2", "Wool: March 31, 2023 = 1; June 30, 2023 = 2"),
        (" | 2023 Budget | 2022 Actual\nWool | (1.5)% | n/a", "Wool: 2023 Budget = -1.5%; 2022 Actual = n/a"),
        (" | Leeds mill | York mill\nWool | 1 234 | (5", "Wool: Leeds = 1 234; York = (5"),
        (" | Q4 2022 | Q1 2023 | Q2 2023\nWool | 1 | 2 | 3", "Wool: Q2 2023 = 3; Q1 2023 = 2; Q4 2022 = 1"),
        (" | FY22 | FY23 | Exchange\nWool | 1.250 | 2.50 | 3", "Wool: FY23 = 2.5; FY22 = 1.250; Exchange = 3"),
        ("$'000 | 2023\nWool | 1", "Wool ($'000): 2023 = 1"),
        ("In millions | 2023\nWool per share | 1", "Wool per share: 2023 = 1"),
        (" | Tons\nFiscal 2022 | \nWool | 1", "Fiscal 2022, Wool: Tons = 1"),
        ("Year | Dye | Wool\n2022 | 1 | 2\n2023 | 3 | 4", "Wool: 2023 = 4; 2022 = 2"),
        (" | Tons | Change\nWool | 1 | 2", "Wool: Tons = 1; Change = 2"),
    ],
)
def test_columns_stay_distinct_and_only_plain_figures_are_rewritten(table, expected):
    assert evidence("wool", table) == expected


def test_rows_with_one_label_keep_their_sections():
    table = " | 2023\nAssets: | \nOther | 3\nDebts: | \nOther | 4"
    assert evidence("What is other?", table, 2) == "Assets, Other: 2023 = 3\nDebts, Other: 2023 = 4"


def test_rows_of_two_companies_keep_their_tables_titles():
    context = "Cedar\nIt grew.\n | 2024\nRevenue | 900\n## Douglas\nIncome statement\n | 2024\nRevenue | 120"
    assert evidence("What was Douglas's revenue?", context) == "Douglas, Income statement, Revenue: 2024 = 120"
    assert evidence("What was Cedar's revenue?", context) == "Cedar, Revenue: 2024 = 900"


def test_a_share_brings_the_total_and_weak_matches_can_be_left_out():
    assert evidence("What portion was dye in 2023?", passages=2).endswith("Total (millions): 2023 = 505; 2022 = 444.5")
    assert "\n" not in evidence("What was dye in 2023?", passages=2, min_relevance=0.8)


def test_rows_come_in_the_order_of_the_question_however_well_they_match():
    lines = evidence("How far was dye below the cost of wool sales?", passages=3, min_relevance=0.99).split("\n")
    assert [line.partition(" (")[0] for line in lines] == ["Dye", "Cost of wool sales"]


def test_gold_steps_are_dropped_if_they_need_a_figure_that_is_not_shown():
    def steps_left(step):
        problem = Problem("p", Query("How did dye do against a plan of 44?", REPORT), Reference("1", (step,)))
        return with_excerpt(problem, EvidenceSettings(passages=1), None).reference.steps

    assert steps_left("5 / 44 * 100 = 11.4") and not steps_left("5 / 1400 = 0.004")


@given(st.lists(st.sampled_from([" | ", "\n", "2022", "2023", "(3.50)", "Wool", ". ", " ", "-", "May"])).map("".join))
def test_any_text_gives_at_most_so_many_lines(context):
    assert evidence("wool in 2023", context, 2).count("\n") < 2
