"""The recipes and Python examples of the released manual still run. write_files.py copied them to examples.txt."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from loopback import stand_in
from openpyxl import Workbook
from released.project import ARCHIVE, MANUAL
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(re.findall(r"^==> (.*) <==\n((?:(?!==> ).*\n)*)", MANUAL.read_text(), re.M))
POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGINS = '''
def cites_table(completions, bonus, **_):
    return [bonus] * len(completions)

def exchange_rate(currency: str) -> float:
    """Gives a currency's rate.

    Args:
        currency: Its code.
    """
    return 1.0
'''


def named(pattern):
    return [name for name in EXAMPLES if re.fullmatch(pattern, name)]


def write(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)


@pytest.fixture
def examples(tmp_path, monkeypatch, policy_folder):
    """Their texts, in a working folder that has the tutorial's project and the other files that they name."""
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "tenancy", tmp_path / "mine"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("JUDGE_KEY", "key")
    monkeypatch.setenv("RLPRM_TOKEN", "token")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(members=(each for each in archive if each.name.startswith("./prm-2")), filter="data")
    Path("prm-2").rename("prm")
    write_datasets()
    write("mine.py", PLUGINS)

    with stand_in(lambda *_: (200, {})) as url:
        texts = {name: re.sub(r"http://[\d.:]+", url, t.replace(POLICY, policy_folder)) for name, t in EXAMPLES.items()}
        for name, text in texts.items():
            own_name = re.match(r"# (\w+\.(py|yaml))\n", text)
            write(own_name[1] if own_name else name.removeprefix("examples/tenancy/"), text)
        yield texts


def write_datasets():
    def lines(row):
        return "".join(json.dumps(row | {"question": f"What is {n} + 1?"}) + "\n" for n in range(40))

    for file in ("questions.jsonl", "held_out.jsonl"):
        write(file, lines({"answer": "3", "steps": ["2 + 1 = 3"]}))
    record = json.loads((ROOT / "tests/fixtures/finqa.json").read_text())[0]
    pages = [record | {"id": f"CO{n}/2020/page_1.pdf-1", "filename": f"CO{n}/2020/page_1.pdf"} for n in range(40)]
    for split, records, hops in ("train", pages[4:], "train"), ("test", pages[:4], "dev"):
        write(f"FinQA/dataset/{split}.json", json.dumps(records))
        write(f"MedQA/questions/US/{split}.jsonl", lines({"options": {"A": "2", "B": "3"}, "answer": "B"}))
        write(f"musique/musique_ans_v1.0_{hops}.jsonl", (ROOT / "tests/fixtures/musique.jsonl").read_text())
    write("MedQuAD/gout.md", "Gout is arthritis.")

    workbook = Workbook()
    sheet = workbook.create_sheet("train")
    sheet.append(["Issue", "Ruling", "Judgment"])
    sheet.append(["Which section applies?", "4", "documents/tenancy_code.pdf"])
    workbook.save("cases.xlsx")


def dry_run(rlprm, file, *flags):
    assert re.search(r"^model: |runs of", rlprm("train", file, "--dry-run", *flags).out, re.M)


RECIPES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name == "recipes/fin_ablation.yaml"))
    for name in named(r"(recipes|examples)/.*")
]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes_the_dry_run(examples, rlprm, name):
    """Beside the presets and recipes of its own release, as `rlprm init` left it."""
    smaller = ["--data.train.size", 8] * bool(re.match("recipes/(fin|med)_(?!rlag)", name))
    dry_run(rlprm, name.removeprefix("examples/tenancy/"), *smaller)


@pytest.mark.parametrize("name", sorted(set(named(r"docs/.*\.yaml")) - set(named("docs/tutorial.*"))))
def test_a_fragment_of_a_recipe_passes_the_dry_run(examples, rlprm, name):
    """On top of today's bundled recipes and presets."""
    for folder in ("recipes", "rewards", "trainers"):
        shutil.rmtree(folder)
    fields = YAML(typ="safe").load(examples[name])
    if isinstance(fields, list) or "prm" in fields:
        fields = {"rewards": ["outcome", *(fields if isinstance(fields, list) else [fields])]}
    if "data" in fields:
        fields = {"rewards": ["outcome"], "warm_start": None} | fields
    write("fragment.yaml", json.dumps({"extends": "fin_grpo"} | fields))
    model = re.search("^model: (.*)", examples["recipes/fin_grpo.yaml"], re.M)[1]
    dry_run(rlprm, "fragment.yaml", "--model", model, "--data.train.size", 8)


@pytest.mark.parametrize("name", sorted(set(named(r"docs/.*\.py")) - set(named("docs/tutorial.*"))))
def test_a_python_example_runs_and_gives_what_its_comments_say(examples, name):
    code = re.sub(r"^(.+)  # (True|None|\[.*\]).*", r"assert \1 == \2", examples[name], flags=re.M)
    exec(code, {"table": "Item | 2023\nCash | 3\nDebt | 5"})


TINY = "--warm_start null --trainer.max_completion_length 8 --trainer.gradient_accumulation_steps 1"
TINY += " --trainer.max_steps 1 --trainer.bf16 false --trainer.report_to none --output_dir run"


def test_the_tutorial_on_rewards_trains(examples, rlprm):
    rlprm("train", "mine.yaml", *TINY.split(), "--data.validation", "null", "--data.eval", "null")
    metrics = Path("run/metrics.jsonl").read_text()
    assert "rewards/cites_section/mean" in metrics and "rewards/ShowsWorking/mean" in metrics


def test_the_tutorial_on_trl_trains(examples, rlprm):
    exec(Path("train.py").read_text(), {})
    rlprm("train", "sums.yaml", *TINY.split())
    assert Path("out/checkpoint-2").is_dir() and Path("run/final").is_dir()
