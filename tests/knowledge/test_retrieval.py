import logging

import pytest

from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.types import Passage


def search(texts, query, k=10):
    index = Index([Passage(str(number), text) for number, text in enumerate(texts)])
    return [int(passage.id) for passage in index.search(query, k)]


def test_matches_come_best_first_and_ties_in_order():
    texts = ["net debt", "gross margin", "cash flow", "net margin", "net debt"]
    assert search(texts, "the net margin") == [3, 1, 0, 4]
    assert search(texts, "the net margin", k=3) == [3, 1, 0]


@pytest.mark.parametrize(("texts", "query"), [([], "cash"), (["", "the"], "cash"), (["cash"], ""), (["cash"], "debt")])
def test_no_match_gives_nothing(texts, query):
    assert search(texts, query) == []


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("4,180 $4180 (4,180.00)", ["4180"] * 3),
        ("12.50% .5 7 0 100.", ["12.5", "0.5", "7", "0", "100"]),
        ("2021,2022", ["2021", "2022"]),
        ("Liabilities, taxes, losses, assets, basis", ["liability", "tax", "loss", "asset", "basis"]),
    ],
)
def test_spellings_are_folded(text, tokens):
    assert tokenize(text) == tokens


def test_indexing_is_silent(capsys, caplog):
    with caplog.at_level(logging.DEBUG):
        assert search(["", "cash"], "cash") == [1]
    assert capsys.readouterr() == ("", "")
    assert not caplog.records
