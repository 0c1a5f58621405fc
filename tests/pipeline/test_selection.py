import json
from pathlib import Path

import pytest

from rlprm.config.data import DataSettings, load_datasets
from rlprm.config.resolve import nest, parse_overrides
from rlprm.errors import UserError


@pytest.fixture(autouse=True)
def sheets(tmp_path, monkeypatch):
    """Row n is of the kind "sum" if n is even, and comes from filing n // 4."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"a": range(40), "b": range(21, 61), "test": range(36, 42)}.items():
        rows = [f"{n},What is {name}{n}?,{n},{['Sum', 'span'][n % 2]},{n // 4}" for n in numbers]
        Path(f"{name}.csv").write_text("\n".join(["id,Question,Answer,Answer type,Filing", *rows]))


def load(flags="", **section):
    return load_datasets(
        DataSettings(**{"train": "a.csv"} | section | nest(parse_overrides(flags.split())).get("data", {}))
    )


def ids(problems):
    return [int(problem.id) for problem in problems]


def filings(problems):
    return {problem.columns["Filing"] for problem in problems}


def test_rows_are_selected_in_every_dataset_and_counted():
    data = load("--data.train a.csv b.csv --data.eval test.csv", where={"answer_type": "sum", "filing": [9, 10.0]})
    assert (ids(data.train), ids(data.eval["test"])) == ([36, 38, 36, 38, 40, 42], [36, 38, 40])
    assert [note.split(" rows")[0] for note in data.notes] == [
        "test.csv: left out 3 of 6",
        "a.csv: left out 38 of 40",
        "b.csv: left out 36 of 40",
    ]


def test_a_source_has_its_own_selection_and_generated_problems_have_none():
    own = {"source": "a.csv", "where": {"answer_type": "span"}, "size": 2}
    whole, generated = {"source": "test.csv", "where": {}}, {"source": "finance", "size": 3}
    data = load(train=own, eval=[whole, generated], where={"answer_type": "sum"})
    assert (ids(data.train), [*map(len, data.eval.values())]) == ([1, 3], [6, 3])


@pytest.mark.parametrize(
    ("where", "found"), [({"kind": "sum"}, "id, Answer type, Filing"), ({"answer_type": "count"}, "'span' in 20")]
)
def test_a_selection_that_cannot_be_met_says_what_there_is(where, found):
    with pytest.raises(UserError, match=f"a.csv.*{found}.*--data.where null"):
        load(where=where)
    assert len(load("--data.where null", where=where).train) == 40


@pytest.mark.parametrize("validation", [0.3, {"source": "b.csv", "where": {"filing": [5, 9]}}])
def test_no_filing_is_in_two_splits(validation):
    data = load(train=["a.csv", "b.csv"], validation=validation, eval="test.csv", split_by="filing")
    splits = [filings(own) for own in (data.train, data.validation, data.eval["test"])]
    assert all(splits)
    assert sum(map(len, splits)) == len(set().union(*splits)) == 16
    assert "a.csv: left out 4 of 40 rows, for sharing their filing with data.eval." in data.notes


def test_splitting_by_a_column_that_all_share_or_none_has(caplog):
    with pytest.raises(UserError, match="split_by null"):
        load(eval="a.csv", split_by="filing")
    assert len(load(eval="test.csv", validation=0.1, split_by="Filings").train) == 36
    assert "Did you mean 'Filing'?" in caplog.text


def test_the_dry_run_gives_the_counts(recipe, rlprm):
    flags = ["--data.train", "a.csv", "--data.where", json.dumps({"answer_type": "sum"}), "--rewards", "outcome"]
    printed = rlprm("train", recipe, "--dry-run", *flags, "--warm_start", "null")
    assert "# a.csv: left out 20 of 40 rows" in printed.out
    assert "a.csv: left out 20 of 40 rows" in printed.err
