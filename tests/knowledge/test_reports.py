import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.knowledge.contexts import cut_context, split_context
from rlprm.knowledge.tables import format_table

REPORT = """\
The mill was founded by weavers. Wool prices rose by 12% in the spring. The board met often.
Item | 2022 | 2023
Current assets: |  |\x20
Cash | 11 | 14
Inventory | 35 | 55
Debts: |  |\x20
Loans | 70 | 60"""


def texts(context):
    return [passage.text for passage in split_context(context)]


def test_sentences_survive_decimals_and_abbreviations():
    assert texts("Loom Inc. Holdings earned 1.5 million. U.S. Sales fell.\nno debt .") == [
        "Loom Inc. Holdings earned 1.5 million.",
        "U.S. Sales fell.",
        "no debt .",
    ]


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("Item | 2022 | 2023\nWool | 35 | 55", ["Wool: 2022 = 35; 2023 = 55"]),
        ("Item | 2022 | 2023\nWool | 1990 | 2010\nDye | 1 | ", ["Wool: 2022 = 1990; 2023 = 2010", "Dye: 2022 = 1"]),
        ("| Item | 2022 |\n|---|--:|\n| Wool | 35 |", ["Wool: 2022 = 35"]),
        ("Item\xa0|\xa02022\nWool\xa0|\xa035", ["Wool: 2022 = 35"]),
        ("Wool | $ 35\nDye | (4)", ["Wool: $ 35", "Dye: (4)"]),
        ("Site | Use\nLeeds | Mill\nYork | Shop", ["Leeds: Use = Mill", "York: Use = Shop"]),
        (
            " | Year to June | \n(in millions) | 2022 | 2023\nWool | 35 | 55",
            ["Wool (in millions; Year to June): 2022 = 35; 2023 = 55"],
        ),
        (
            " | 2022 |  | 2023 | \n | Tons | Cost | Tons | Cost\nWool | 1 | 2 | 3 | 4",
            ["Wool: 2022 Tons = 1; 2022 Cost = 2; 2023 Tons = 3; 2023 Cost = 4"],
        ),
        (
            " | 2023\nAssets: | \nWool | 35\nTotal assets | 35\nEquity | 9",
            ["Assets, Wool: 2023 = 35", "Assets, Total assets: 2023 = 35", "Equity: 2023 = 9"],
        ),
        (
            " | 2022 | 2023\nWool | 1 | 2\n | 2020 | 2021\nWool | 3 | 4",
            ["Wool: 2022 = 1; 2023 = 2", "Wool: 2020 = 3; 2021 = 4"],
        ),
    ],
)
def test_rows_carry_their_headers(table, rows):
    assert texts(table) == rows


def test_cells_cannot_break_a_table():
    assert format_table([["a|b", "two\nlines", None, 0]]) == "a/b | two lines |  | 0"


def test_a_report_that_fits_is_unchanged():
    assert cut_context("inventory", REPORT, len(REPORT)) == REPORT


def test_a_cut_keeps_what_is_asked_about_in_order_with_its_headers():
    expected = "Wool prices rose by 12% in the spring.\nItem | 2022 | 2023\nCurrent assets: |  | \nInventory | 35 | 55"
    assert cut_context("What is inventory at new wool prices?", REPORT, len(expected)) == expected


def test_tables_brought_together_stay_apart():
    context = "Item | 2022\nWool | 35\nA long remark that nobody asked about.\nSite | Staff\nLeeds | 8"
    assert texts(cut_context("wool in Leeds", context, 50)) == ["Wool: 2022 = 35", "Leeds: Staff = 8"]


def test_a_number_is_never_cut_in_two():
    assert cut_context("sales", "Sales were 123,456 in all", 14) == "Sales were"


@given(st.lists(st.sampled_from([" | ", "|", "\n", "2022", "35", "Wool", ". ", " ", "---"])).map("".join), st.data())
def test_any_text_is_cut_to_size_and_has_unique_passage_ids(context, data):
    budget = data.draw(st.integers(0, len(context)))
    assert len(cut_context("wool", context, budget)) <= budget
    passages = split_context(context)
    assert len({passage.id for passage in passages if passage.text}) == len(passages)
