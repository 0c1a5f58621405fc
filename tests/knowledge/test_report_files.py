import pytest
from openpyxl import Workbook
from reports import prose, row, statement, write_pdf

from rlprm.errors import UserError
from rlprm.knowledge.report_files import report_text

STATEMENT = """\
Kiln Works Annual Report
Kiln Works fires bricks and tiles at four plants, and sells them to builders throughout the north of England. \
Demand from builders rose in the year, and the company signed a long-term contract for $2.5 million with two large \
builders.
Year ended December 31, (in thousands) | 2023 | 2022 | 2021
Revenue: |  |  |\x20
Net sales | $12,480 | $11,020 | $9,875
Royalties | 310 |  | 95^2
Loss on the disposal of kilns and other equipment | (1,204) | \u2014 | (88)
 | $11,586 | $11,020 | $9,882

The notes are part of these statements."""


@pytest.fixture
def read_pdf(tmp_path):
    def read(*pages, **options):
        write_pdf(tmp_path / "a.pdf", *pages, **options)
        return report_text(tmp_path / "a.pdf")

    return read


@pytest.mark.parametrize(("order", "turned"), [(list, False), (sorted, False), (list, True)])
def test_a_statement_in_a_pdf_comes_out_as_rows(read_pdf, order, turned):
    assert read_pdf(order(statement()), turned=turned) == STATEMENT


def test_a_table_keeps_its_header_on_the_next_page_and_the_next_table_has_its_own(read_pdf):
    first = [*row(700, "", "2023", "2022"), *row(712, "Cash", "5", "4"), (300, 770, "7", "center")]
    second = [*row(50, "Stock", "8", "9"), *row(62, "Debt", "3", "2"), *row(80, "Maturity", "2024", "2025")]
    assert read_pdf(first, [*second, *row(92, "Bonds", "1", "2")]).split("\n\n") == [
        " | 2023 | 2022\nCash | 5 | 4",
        " | 2023 | 2022\nStock | 8 | 9\nDebt | 3 | 2",
        "Maturity | 2024 | 2025\nBonds | 1 | 2",
    ]


def test_text_at_the_margin_is_no_part_of_the_centred_tables_under_it(read_pdf):
    def line(y, *texts):
        return [(260 + 50 * place, y, text, "left") for place, text in enumerate(texts)]

    leases = [(280, 30, "Leases", "left"), (60, 50, "Payments fall due thus:", "left")]
    leases += [*line(66, "2025", "120"), *line(82, "2026", "110")]
    shops = [(60, 110, "Shops", "left"), *line(126, "Term", "New", "Shut"), *line(142, "Q1", "12", "3")]
    assert read_pdf(leases + shops).split("\n\n") == [
        "Leases\nPayments fall due thus:\n2025 | 120\n2026 | 110",
        "Shops\nTerm | New | Shut\nQ1 | 12 | 3",
    ]


def test_a_heading_stands_in_each_column_that_it_spans(read_pdf):
    def line(y, *texts):
        return [(x, y, text, "right") for x, text in zip((80, 300, 360, 420, 480), texts, strict=True)]

    years = [(320, 50, "2023", "center"), (440, 50, "2022", "center")]
    body = [*line(62, "Plant", "Tons", "Share", "Tons", "Share"), *line(74, "North", "30", "60 %", "20", "50 %")]
    assert (
        read_pdf(years + body) == "Plant | 2023 Tons | 2023 Share | 2022 Tons | 2022 Share\nNorth | 30 | 60% | 20 | 50%"
    )


def test_prose_in_two_columns_and_a_list_are_no_tables(read_pdf):
    left = ["Clay is dug from two pits", "near the plant and left to", "weather for a whole winter."]
    right = ["The kilns burn gas that is", "bought a year in advance at", "a price fixed each spring."]
    items = [(x, y, text, "left") for y in (120, 131) for x, text in [(50, "\u2022"), (80, f"Risk {y}")]]
    page = [*prose(50, *left), *prose(50, *right, x=300)]
    assert read_pdf(page, items).split("\n") == [" ".join(left), " ".join(right), "\u2022 Risk 120", "\u2022 Risk 131"]


SAVED = {
    "spaces.txt": "Sales rose\nin 2023.\n\nItem        2023     2022\n------    ------   ------\n"
    "Sales     $  1,200  $  900\nLoss .....   (30)      5\n",
    "tabs.txt": "Sales rose in 2023.\nItem\t2023\t2022\nSales\t$1,200\t$900\nLoss\t(30)\t5\n",
    "bars.md": "Sales rose\nin 2023.\n\n|Item|2023|2022|\n|:--|--:|--:|\n|**Sales**|$1,200|$900|\n|Loss|(30)|5|\n",
    "filing.htm": "<p>Sales rose\nin 2023.<table><tr><td>Item<td><td colspan=2>2023<td><td colspan=2>2022"
    "<tr><td>Sales<td><td>$<td>1,200<td><td>$<td>900<tr><td>Loss<td><td colspan=2>(30<td>)<td colspan=2>5</table>",
    "export.csv": 'Sales rose in 2023.\n\nItem,2023,2022\nSales,"$1,200",$900\n\nLoss,(30),5\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_every_kind_of_file_gives_the_same_lines(tmp_path, name):
    (tmp_path / name).write_text(SAVED[name])
    expected = "Sales rose in 2023.\nItem | 2023 | 2022\nSales | $1,200 | $900\nLoss | (30) | 5"
    assert report_text(tmp_path / name) == expected


def test_a_workbook_gives_every_table_of_every_sheet(tmp_path):
    book = Workbook()
    book.active.title = "Income"
    for cells in (["In millions"], [None, 2023], ["Sales", 80], [], ["Plant", "Staff"], ["North", 12]):
        book.active.append([None, *cells])
    book.create_sheet("Notes").append(["Sales include tiles."])
    book.save(tmp_path / "a.xlsx")
    assert report_text(tmp_path / "a.xlsx").split("\n\n") == [
        "Income\nIn millions\nIn millions | 2023\nSales | 80",
        "Plant | Staff\nNorth | 12",
        "Notes\nSales include tiles.",
    ]


def test_decimal_commas_are_respelt_and_a_changed_file_is_read_again(tmp_path):
    (file := tmp_path / "a.csv").write_text("Posten;2023\nUmsatz;1.200,5\n")
    assert report_text(file) == "Posten | 2023\nUmsatz | 1200.5"
    file.write_text(" \n")
    with pytest.raises(UserError, match="holds no text"):
        report_text(file)
