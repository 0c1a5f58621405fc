import datasets
import pytest

from rlprm.errors import UserError
from rlprm.tasks.readers import read_problems


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub, and lists the requests made to it."""
    requests = []

    def load_dataset(source, name, split):
        requests.append((source, name, split))
        if source != "owner/sums-v1.5":
            raise FileNotFoundError("Dataset not found.")
        rows = {part: [{"question": part, "answer": "1 + 1 = 2\n#### 2"}] for part in ("train", "test")}
        splits = {part: datasets.Dataset.from_list(own) for part, own in rows.items()}
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return requests


def test_a_hub_name_is_loaded_with_its_split_and_subset(hub):
    [problem] = read_problems("owner/sums-v1.5", split="test", subset="main")
    assert hub == [("owner/sums-v1.5", "main", "test")]
    assert (problem.query.question, problem.reference.answer) == ("test", "2")


@pytest.mark.parametrize(
    ("source", "message"), [("owner/sums-v1.5", "Set `split` to one of: train, test"), ("owner/x", "Dataset not found")]
)
def test_hub_mistakes_are_explained(hub, source, message):
    with pytest.raises(UserError, match=message):
        read_problems(source)


@pytest.mark.parametrize("source", ["trian", "dta/train.jsonl", "dta/train.jsnol", "data/trian", "./a/b", "a/b/c"])
def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, monkeypatch, source):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no such file"):
        read_problems(source)
    assert not hub


def test_a_split_of_a_file_is_refused_rather_than_ignored(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "q", "answer": "a"}')
    with pytest.raises(UserError, match="a file has no splits"):
        read_problems(str(tmp_path / "rows.jsonl"), split="test")


def test_a_local_folder_is_read_by_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "sums").mkdir()
    (tmp_path / "sums" / "train.jsonl").write_text('{"question": "q", "answer": "a", "level": 3}\n')
    [problem] = read_problems(str(tmp_path / "sums"))
    assert (problem.id, problem.query.question, problem.columns) == ("sums-1", "q", {"level": 3})
