import json
import re
from decimal import Decimal

import pytest

from rlprm.files.text import BUNDLED
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.tasks.finance import MathsSettings, MedicineSettings, check_steps, generate_problems
from rlprm.tasks.finance.case import load_catalogue, slug

CATALOGUE = load_catalogue("finance")


@pytest.fixture(scope="module")
def entries():
    lines = (BUNDLED / "data" / "finance" / "knowledge.jsonl").read_text(encoding="utf-8").splitlines()
    by_id = {entry["id"]: entry for entry in map(json.loads, lines)}
    assert len(by_id) == len(lines)
    return by_id


def test_entries_are_short_marked_and_sourced(entries):
    assert len(entries) >= 100
    for entry in entries.values():
        assert entry["provenance"] == "model-written"
        assert entry["text"].startswith(entry["title"])
        assert len(entry["text"].split()) <= 30
        assert entry["kind"] in {"ratio", "definition", "identity", "rule"}
        assert bool(entry.get("source")) == (entry["kind"] == "rule")


def test_every_step_has_an_entry_that_states_its_formula_in_the_same_names(entries):
    for quantity in CATALOGUE.quantities.values():
        left, right = (f"prior-year {each.name}" if each.lag else each.name for each in quantity.operands)
        formula = f"{quantity.name} = {left} {quantity.symbol} {right}."
        assert entries[slug(quantity.name)]["text"].lower().startswith(formula.lower())


def test_thresholds_agree_wherever_they_are_stated(entries):
    uses = [(each.right.name, each.name) for each in CATALOGUE.quantities.values() if each.right.kind == "rule"]
    assert {rule for rule, _ in uses} == set(CATALOGUE.rules)
    for rule, quantity in uses:
        for name in (rule, quantity):
            text = entries[slug(name)]["text"]
            assert [Decimal(percent) / 100 for percent in re.findall(r"([\d.]+)%", text)] == [CATALOGUE.rules[rule]]
            assert str(CATALOGUE.rules[rule]) in text


def test_no_name_means_two_things():
    assert len(CATALOGUE.spellings) == len(CATALOGUE.items) + len(CATALOGUE.rules) + len(CATALOGUE.quantities)


@pytest.mark.parametrize("settings", [MedicineSettings, MathsSettings])
def test_other_domains_state_every_formula_and_can_be_checked_and_corrupted(settings):
    catalogue = load_catalogue(settings.domain)
    file = BUNDLED / "data" / settings.domain / "knowledge.jsonl"
    by_id = {entry["id"]: entry for entry in map(json.loads, file.read_text().splitlines())}
    for quantity in catalogue.quantities.values():
        left, right = (f"prior-year {each.name}" if each.lag else each.name for each in quantity.operands)
        formula = f"{quantity.name} = {left} {quantity.symbol} {right}."
        assert by_id[slug(quantity.name)]["text"].lower().startswith(formula.lower())
    assert all(
        (entry.get("notice") == "not for clinical use") == (settings is MedicineSettings) for entry in by_id.values()
    )

    problems = generate_problems(settings(), "train", len(catalogue.formulas))
    assert not any(error for problem in problems for error in check_steps(problem, problem.reference.solution))
    by_name = {problem.id: problem for problem in problems}
    for item in corrupted_traces(problems, 60, seed=0):
        assert tuple(check_steps(by_name[item.about["problem"]], item.trace.steps)) == item.errors
