import ast
import json
import pickle
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
from tiny import problem

from rlprm.config.recipe import validate_recipe
from rlprm.config.resolve import parse_overrides, read_recipe
from rlprm.files.text import BUNDLED
from rlprm.files.yaml import read_yaml
from rlprm.pipeline.train.rl import prepare
from rlprm.rollout.prompts import SYSTEM_PROMPT
from rlprm.tasks.selection import hold_out, mix

FIXTURES = Path(__file__).parents[1] / "fixtures"


def job(recipe, *flags):
    return prepare(*read_recipe(str(recipe), parse_overrides(list(map(str, flags)))))


def test_later_layers_win(recipe):
    found = job(
        recipe, "--trainer.learning_rate=1e-5", "--rewards.grounded_prm.credit.threshold", 0.7, "--lora", "null"
    )
    assert found.args.learning_rate == 1e-5  # the flag
    assert found.args.max_steps == 2  # the file
    assert found.recipe.data.finance.years == 1  # the recipe that it extends
    assert found.args.save_total_limit == 2  # the preset
    assert found.recipe.rewards[2].credit.threshold == 0.7 and found.recipe.lora is None


def test_a_dry_run_prints_a_recipe_that_resolves_to_itself_and_makes_nothing(recipe, rlprm, tmp_path):
    (recipe.parent / "grpo.yaml").write_text("logging_steps: 2")  # the bundled preset must not come back
    printed = rlprm("train", recipe, "--dry-run", "--output_dir", "out", "--model", "no/such-model").out
    (tmp_path / "again.yaml").write_text(printed)
    assert "2 problems x 4 rollouts" in printed
    assert rlprm("train", "again.yaml", "--dry-run").out == printed
    assert not (tmp_path / "out").exists()
    assert "without the model's chat template" in printed and f"# | {SYSTEM_PROMPT}\n" in printed


@pytest.mark.parametrize("kind", [[], ["--search.methods", "[greedy]"]])
def test_a_dry_run_shows_a_whole_prompt_in_which_text_stays_text(recipe, rlprm, tmp_path, kind):
    breaks = "\n\r\x0b\x0c\x1c\x85\u2028\u2029"
    context = 'coding: none """ \x1b[2J\x00\ufeff\\' + "".join(f"{each}seed: 7" for each in breaks)
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "Why?", "context": context, "answer": 1}))
    flags = ["--data.train", "q.jsonl", "--rewards", "outcome", "--warm_start", "null", "--system_prompt", "Be brief."]
    printed = rlprm("train", recipe, "--dry-run", *flags, *kind).out
    shown = "".join(line for line in printed.split("\n") if line.startswith("# | "))
    assert re.search(r"system.*Be brief\..*user.*coding: none(.*seed: 7){8}.*Why\?.*assistant", shown)
    assert printed.replace("\n", "").isprintable()
    assert len(ast.parse(printed.encode()).body) == 4  # those of the launch line
    (tmp_path / "again.yaml").write_text(printed)
    assert rlprm("train", "again.yaml", "--dry-run").out == printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--modle x", "unknown key 'modle'. Did you mean 'model'?"),
        ("--trainer.max_step 3", "Did you mean 'max_steps'?"),
        ("--data.train.sise 3", "Did you mean 'size'?"),
        ("--data.validation.sise 3", "Did you mean 'size'?"),
        ("--rewards.grounded_prm.credit.treshold 0.4", "Did you mean 'threshold'?"),
        ("--rewards.grounded.weight 2", "Did you mean 'grounded_prm'?"),
        ("--rewards [outcom]", "Did you mean 'outcome'?"),
        ("--rewards [mine.py:varity]", "Did you mean 'variety'?"),
        ("--rewards [absent.py:f]", "not beside the recipe"),
        ("--rewards [absent:f]", "Cannot import"),
        ("--rewards [outcome,outcome]", "two rewards are called"),
        ("--rewards.outcome.credit survivor", "scores whole rollouts"),
        ("--rewards.outcome.options.tolerence 1", "options.tolerence"),
        ("--rewards.grounded_prm.prm.path nowhere", "is not a PRM"),
        ("--rewards.grounded_prm.prm.knowledge nowhere.jsonl", "nowhere.jsonl"),
        ("--trainer.max_steps many", "trainer.max_steps: Input should be a valid integer"),
        ("--trainer.num_generations 3", "divisible"),
        ("--trainer.per_device_train_batch_size 0", "1 or more"),
        ("--trainer.importance_sampling_level sequence", "erase step credit"),
        ("--trainer.vllm_mode server", "no effect without vLLM"),
        ("--trainer.seed 1", "at the top of the recipe"),
        ("--data.train missing.jsonl", "missing.jsonl"),
        ("--data.train bare.jsonl", "no PRM can be trained"),
        ("--data.train bare.jsonl --rewards [outcome]", "no training problem has gold `steps`"),
        ("--data.validation null --early_stopping_patience 2", "needs validation"),
        ("--trainer.report_to wanb", "Did you mean 'wandb'?"),
        ("--trainer.sync_ref_model true", "reference model of its own"),
        ("--trainer.metric_for_best_model loss", "validation metric"),
        ("--format 2", "format"),
        ("--seed", "has no value"),
        ("stray", "Cannot read 'stray'"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(recipe, rlprm, tmp_path, flags, message):
    (tmp_path / "bare.jsonl").write_text('{"question": "1 + 2?", "answer": "3"}')
    assert message in rlprm("train", recipe, "--model", "no/such-model", *flags.split(), status=2).err
    assert not (tmp_path / "runs").exists()


def test_recipes_that_extend_each_other_are_refused(rlprm, tmp_path):
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    assert "leads back" in rlprm("train", tmp_path / "a.yaml", status=2).err


def test_every_model_is_found_beside_the_recipe_but_what_an_endpoint_serves_is_only_a_name(recipe):
    (folder := recipe.parent / "mine").mkdir()
    judge = {"model": "mine", "evidence": {"embedder": "mine"}}
    served = {"model": "mine", "endpoint": {"url": "http://127.0.0.1:1/v1"}}
    prm = {"labels": {"method": "judge", "judge": judge}, "training": {"backbone": "mine"}}
    flags = {"rewards": [{"prm": prm}, {"prm": {"judge": served}}], "trainer.critic_model": "mine"}
    fields, places = read_recipe(str(recipe), flags)
    located = validate_recipe(fields, recipe).located(places)
    trained, remote = (spec.prm for spec in located.rewards)
    names = trained.training.backbone, trained.labels.judge.model, trained.labels.judge.evidence.embedder
    assert {*names, located.trainer["critic_model"]} == {str(folder)} and remote.judge.model == "mine"


def test_models_in_the_working_folder_keep_the_names_that_caches_and_unfinished_runs_know(recipe):
    Path("mine").mkdir()
    judge = {"model": "mine", "evidence": {"embedder": "mine"}}
    prm = {"labels": {"method": "judge", "judge": judge}, "training": {"backbone": "mine"}}
    flags = {"rewards": [{"prm": prm}, {"prm": {"judge": {"model": "mine"}}}], "trainer.critic_model": "mine"}
    fields, places = read_recipe(str(recipe), flags)
    written = validate_recipe(fields, recipe)
    located = written.located(places)
    assert (located.rewards[0].prm, located.trainer) == (written.rewards[0].prm, written.trainer)
    assert located.rewards[1].prm.judge.model == str(Path("mine").resolve())


def test_a_recipe_reaches_a_stages_own_process_without_the_plugins_that_it_has_loaded(recipe):
    (recipe.parent / "own.py").write_text("def cut(text):\n    return [text]\n\ndef rule(group):\n    return []\n")
    loaded = job(recipe, "--steps.split", "own.py:cut", "--rewards.grounded_prm.credit", "own.py:rule").recipe
    sent = pickle.dumps(loaded)
    assert b"rlprm_plugin_own" not in sent  # a module that no other process can import
    assert pickle.loads(sent) == loaded and pickle.loads(sent).steps.splitter("a") == ["a"]


def test_a_generators_name_means_the_generator_whatever_the_working_folder_holds(recipe):
    Path("maths").mkdir()
    sources = job(recipe, "--data.eval", "[{source: maths, size: 2}]").recipe.data.eval
    assert [each.source for each in sources] == ["maths"]


def test_a_preset_beside_the_recipe_comes_before_the_bundled_one(recipe):
    (recipe.parent / "outcome.yaml").write_text("use: rlprm:OutcomeReward\nweight: 5")
    assert job(recipe).recipe.rewards[0].weight == 5


@pytest.mark.parametrize(
    "use", ["mine:variety", "mine.py:variety", "installed_rewards:variety", "shiny", "brevity.py:Brevity"]
)
def test_each_way_to_name_a_reward(recipe, tmp_path, monkeypatch, use):
    site = tmp_path / "site"
    (site / "shiny-1.dist-info").mkdir(parents=True)
    (site / "shiny-1.dist-info" / "METADATA").write_text("Name: shiny\nVersion: 1\n")
    (site / "shiny-1.dist-info" / "entry_points.txt").write_text("[rlprm.rewards]\nshiny = installed_rewards:variety\n")
    (site / "installed_rewards.py").write_text((recipe.parent / "mine.py").read_text())
    monkeypatch.syspath_prepend(site)
    assert [each.name for each in job(recipe, "--rewards", json.dumps([use])).rewards] == [use.rpartition(":")[2]]


@pytest.mark.parametrize(
    ("recipe", "train", "held_out"),
    [("finqa_grpo", "finqa", "tatqa"), ("finqa_tool_grpo", "tatqa", "finqa"), ("tatqa_grpo", "tatqa", "tatqa")],
)
def test_the_report_recipes_take_the_published_formats(recipe, train, held_out):
    files = ["--data.train", FIXTURES / f"{train}.json", "--data.eval", FIXTURES / f"{held_out}.json"]
    data = job(recipe, *files, "--data.validation", "null").data
    assert data.train and list(data.eval) == [held_out]
    assert all(0 < len(problem.query.context.splitlines()) <= 3 for problem in data.all)


@pytest.mark.parametrize("path", sorted((BUNDLED / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_a_recipe_is_a_script_that_does_nothing_when_a_child_process_imports_it(path):
    assert "rlprm" in runpy.run_path(str(path), run_name="__mp_main__")
    assert read_yaml(path).keys() & {"model", "extends"}


def test_init_copies_files_that_work_and_overwrites_none(rlprm, tmp_path):
    rlprm("init", tmp_path / "mine")
    (tmp_path / "mine" / "trainers" / "grpo.yaml").write_text("num_generations: 2")
    assert job(tmp_path / "mine" / "recipes" / "fin_grpo.yaml").args.num_generations == 2
    assert "exists already" in rlprm("init", tmp_path / "mine", status=2).err


def test_a_mixture_follows_its_weights_and_drops_nothing():
    small, large = [problem("small")], [problem(f"large {n}") for n in range(6)]
    counts = Counter(item.id for item in mix([small, large], [1, 2]))
    assert counts == {"small": 3} | {item.id: 1 for item in large}


def test_holding_out_keeps_a_document_on_one_side():
    problems = [problem(str(n), document=f"report {n // 2}") for n in range(20)]
    kept, held = hold_out(problems, 0.25)
    assert (len(kept), len(held)) == (14, 6)
    assert not {p.columns["document"] for p in kept} & {p.columns["document"] for p in held}


def test_plain_yaml_runs_as_a_module(tmp_path, monkeypatch, capsys):
    (tmp_path / "plain.yaml").write_text("extends: fin_grpo\nseed: 7")
    monkeypatch.setattr("sys.argv", ["rlprm", str(tmp_path / "plain.yaml"), "--dry-run"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("rlprm", run_name="__main__")
    assert "seed: 7" in capsys.readouterr().out


def test_a_child_adds_to_a_section_that_its_parent_wrote_short(tmp_path):
    (tmp_path / "parent.yaml").write_text("trainer: ppo\ndata: {train: finance}")
    (tmp_path / "child.yaml").write_text("extends: parent.yaml\ntrainer: {max_steps: 3}\ndata: {train: {size: 5}}")
    fields, _ = read_recipe(str(tmp_path / "child.yaml"), {})
    assert fields["trainer"]["algorithm"] == "ppo" and fields["data"]["train"] == {"source": "finance", "size": 5}


@pytest.mark.parametrize("name", ["grpo", "outcome"])
def test_a_recipe_with_a_presets_name_is_not_taken_for_the_preset(tmp_path, name):
    (mine := tmp_path / "mine.yaml").write_text("extends: fin_grpo")
    alone, _ = read_recipe(str(mine), {})
    (tmp_path / f"{name}.yaml").write_text("extends: fin_grpo\nseed: 3")
    assert read_recipe(str(mine), {})[0] == alone


@pytest.mark.parametrize(
    "flags", ["--data a.csv", "--data.eval a.csv", "--data.eval a.csv b.csv", "--data.eval [a.csv]"]
)
def test_the_encoding_flag_holds_however_the_questions_are_named(rlprm, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(f"{name}.csv").write_text("question,answer\nWhat is £1 + £1?,2\n", encoding="cp1252")
    command = ["eval", "/absent", *flags.split(" ")]
    assert "not valid utf-8" in rlprm(*command, status=2).err
    assert "/absent" in rlprm(*command, "--encoding", "cp1252", status=2).err


def test_the_encoding_flag_holds_for_the_split_that_is_labelled(rlprm, recipe):
    Path("a.csv").write_text("question,answer\nWhat is £1 + £1?,2\n", encoding="cp1252")
    flags = "--split eval --data.eval a.csv --encoding cp1252 --warm_start null --model /absent --out labels.jsonl"
    assert "/absent" in rlprm("prm", "label", recipe, *flags.split(), status=2).err
