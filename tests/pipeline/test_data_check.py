import json
from pathlib import Path

TRAIN = """id,Question,Ruling,Document,A,B
1,What fee?,12,act,,
2,what  fee,13,act,,
3,Which court?,C,rules,High,County
4,Why?,one two three four five six seven eight nine ten eleven twelve and so on and on,rules,,
"""
TEST = "id,Question,Ruling,Document\n5,What fee?,12,other\n6,Who?,N/A,ACT\n7,When?,007,new\n"


def test_it_finds_unreadable_answers_duplicates_and_overlap(tmp_path, monkeypatch, rlprm, policy_folder):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text(TRAIN)
    Path("test.csv").write_text(TEST)
    command = ["data", "check", "train.csv", "test.csv", "--column", "answer=Ruling", "--model", policy_folder]
    found = json.loads(rlprm(*command, "--json").out)
    train, test = found["sets"].values()
    assert (train["rows"], [*train["unreadable_answers"]], test["unreadable_answers"]) == (4, ["3", "4"], {})
    assert train["duplicates"] == train["conflicts"] == [["1", "2"]]
    assert test["prompt_lengths"] == {"median": 5, "percentile_95": 9, "longest": 9}  # a token for each byte
    assert [(each["by_question"], each["by_document"]) for each in found["overlaps"]] == [(["5"], ["6"])]
    assert "3: 'C' is none of its options" in rlprm(*command).out
    assert "in characters" in rlprm(*command, "--model", tmp_path).out


def test_a_recipe_is_checked_by_its_splits(recipe, rlprm):
    found = json.loads(rlprm("data", "check", recipe, "--json").out)
    assert [(name, each["rows"]) for name, each in found["sets"].items()] == [
        ("train", 5),
        ("validation", 5),
        ("eval 'finance'", 5),
    ]
    assert "Give it alone" in rlprm("data", "check", recipe, "more.csv", status=2).err
