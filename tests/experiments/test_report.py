import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup

from rlprm.experiments.ablation.results import Analysis, Outline, ResultsFile, RunResult, to_bits
from rlprm.experiments.report import charts
from rlprm.experiments.report.ablation import ablation_report
from rlprm.experiments.report.document import Measure, as_text

HOSTILE = "=cmd|</td><script>alert(1)</script> $\\x$ [a](b) {{ 7*7 }}"


def results_of(folder, arms, **outline):
    """`arms` gives each one's chance of a right answer, and its rows' other fields."""
    rng, results = np.random.default_rng(0), ResultsFile(folder / "study.csv")
    fields = {"name": "study", "model": "m", "budget": ("tokens", 100), "problems": 400, "problems_digest": "d"}
    fields |= {"seeds": {arm: [0, 1, 2, 3] for arm in arms}, "baseline": next(iter(arms))}
    results.open(Outline(**fields | outline, slices={"first half": to_bits([n < 200 for n in range(400)])}), {})
    for arm, (chance, more) in arms.items():
        for seed in range(4):
            flags = rng.random(400) < chance
            results.record(RunResult(arm=arm, seed=seed, accuracy=flags.mean(), correct=to_bits(flags), **more))
    return results


@pytest.fixture
def results(tmp_path):
    slow = {"curve": [(0, 0, 0.5), (50, 100, 0.6), (100, 200, 0.7)], "validation": 0.7, "training_seconds": 200}
    quick = {"curve": [(50, 120, 0.9), (100, 240, 0.9)], "labelling_seconds": 1000, "prm_seconds": 330, "prms": "p"}
    arms = {"outcome": (0.6, slow), "tree": (0.6, slow), "prm": (0.8, quick), HOSTILE: (0.3, slow)}
    return results_of(tmp_path, arms, primary=("prm", "tree"))


def test_costs_to_the_target_and_breaking_even(results):
    study = Analysis.of(results)
    assert (study.to_target("prm").tokens, study.to_target("prm").seconds) == pytest.approx((25, 60))
    assert study.break_even("prm", "tree") == 10  # 1,330 s, at 140 s saved in each run
    assert study.break_even("tree", "prm") is None and study.amortised_seconds("prm") == 1330 / 4


def test_a_stalled_run_is_named_and_does_not_shorten_its_arms_curve(results):
    stalled = {"stalled": "All wrong.", "curve": [(0, 0, 0.5), (20, 40, 0.3)]}
    results.record(results.rows()[0].model_copy(update=stalled))
    assert Analysis.of(results).curves("outcome")[:, :, 2].mean(0) == pytest.approx([0.5, 0.525, 0.6])
    assert "before their budget was spent: outcome seed 0." in as_text(ablation_report(results))


ALL, HARD, EASY = [0, 1, 2, 3], [0, 1], [2, 3]
LEADS = {"outcome": 0, "tree_siblings": 0.04, "grounded_prm": 0.08, "exact_checker": 0.12}
PAYBACK = "Against tree_siblings, grounded_prm breaks even after 4 run(s) to the target (40.0%, seeds 0, 1)."


def uneven_report(folder, *seeds, **outline):
    """Each of LEADS on its seeds. Seeds 2 and 3 begin 30 points higher, and the baseline gains 10 on any."""
    results = results_of(folder, dict.fromkeys(LEADS, (0.5, {})), seeds=dict(zip(LEADS, seeds, strict=True)), **outline)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/ablation_audit", results.audit)
    for row in results.rows():
        start = 0.3 if row.seed in HARD else 0.6
        end = start + 0.1 + LEADS[row.arm]
        changes = {"correct": to_bits(np.arange(400) < round(400 * end)), "validation": end}
        changes |= {"accuracy_before": start if row.arm == "outcome" else None}
        changes |= {"curve": [(0, 0, start), (100, 90, end)], "prm_seconds": 50 * (row.arm == "grounded_prm")}
        results.record(row.model_copy(update=changes))
    return ablation_report(results).sections


@pytest.mark.parametrize("target", [None, 0.4])
def test_arms_race_to_the_target_on_the_same_seeds(tmp_path, target):
    sections = uneven_report(tmp_path, ALL, ALL, HARD, HARD, primary=("grounded_prm", "tree_siblings"), target=target)
    _, said, table, payback, *_ = sections["Accuracy against cost"]
    assert "target is 40.0%" in said and "(seeds 0, 1)" in said
    assert [row[-1].value for row in table.rows] == pytest.approx([10 / (0.1 + lead) for lead in LEADS.values()])
    assert payback == PAYBACK


def test_a_baseline_with_fewer_seeds_still_gives_the_target_and_the_start(tmp_path):
    sections = uneven_report(tmp_path, HARD, ALL, ALL, ALL, primary=("grounded_prm", "tree_siblings"))
    assert PAYBACK in sections["Accuracy against cost"]
    assert "; 30.0% before RL (seeds 0, 1)." in sections["Accuracy"][0]


def test_each_break_even_names_its_own_target(tmp_path):
    sections = uneven_report(tmp_path, ALL, ALL, ALL, HARD, primary=("grounded_prm", "tree_siblings"))
    _, said, _, payback, *_ = sections["Accuracy against cost"]
    assert "target is 40.0%" in said and payback.endswith("(55.0%, seeds 0, 1, 2, 3).")
    assert "; 45.0% before RL." in sections["Accuracy"][0]


@pytest.mark.parametrize(("spans", "view"), [([(0.4, 0.6), (0.4, 0.8), (0, 1)], (17, 83)), ([None] * 3, (18, 62))])
def test_one_wild_interval_does_not_flatten_the_figure(spans, view):
    arms = {str(mean): Measure(mean, "percent", span) for mean, span in zip((0.5, 0.6, 0.2), spans, strict=True)}
    prices = dict.fromkeys(arms, charts.Price(1, 1))
    (axes,) = charts.accuracy_against_cost([charts.Panel("", arms, before=None)], prices, "").axes
    assert axes.get_ylim() == pytest.approx(view)


@pytest.mark.parametrize(
    ("seeds", "heights"),
    [
        ([ALL] * 4, {"Seeds 0, 1, 2, 3": [45, 55, 59, 63, 67]}),
        ([ALL, ALL, HARD, HARD], {"Seeds 0, 1, 2, 3": [45, 55, 59], "Seeds 0, 1": [30, 40, 44, 48, 52]}),
        ([[0, 1, 2], [0, 1, 3], ALL, ALL], {"Seeds 0, 1": [30, 40, 44, 48, 52]}),
        ([HARD, EASY, EASY, EASY], {"Each arm on its own seeds": [40, 74, 78, 82]}),
    ],
)
def test_the_figure_sets_arms_side_by_side_on_the_same_seeds(tmp_path, seeds, heights):
    """A panel's first height is the accuracy before RL, if that is known for all its seeds."""
    sections = uneven_report(tmp_path, *seeds)
    figure = sections["Accuracy against cost"][0].figure
    lines = {axes.get_title(): axes.get_legend_handles_labels()[0] for axes in figure.axes}
    assert {title: [round(line.get_ydata()[0]) for line in own] for title, own in lines.items()} == heights
    assert len(figure.legends[0].texts) == max(map(len, heights.values()))
    assert ("do not compare" in str(sections["Accuracy"][1])) == (seeds != [ALL] * 4)


@pytest.mark.parametrize("baselines", [ALL, []])
def test_the_audit_is_checked_on_the_seeds_that_all_arms_have(tmp_path, baselines):
    said, _ = uneven_report(tmp_path, baselines, ALL, HARD, HARD)["What the audit predicted"]
    assert "(seeds 0, 1)" in said and said.endswith("rank correlation of +1.00.")


def test_an_arm_shows_its_lead_whichever_way_round_the_primary_contrast_is(tmp_path):
    table = uneven_report(tmp_path, *[ALL] * 4, primary=("outcome", "grounded_prm"))["Accuracy"][-1]
    assert [row[-1].value for row in table.rows] == pytest.approx([None, 0.04, 0.08, 0.12])


def test_times_from_different_hardware_are_shown_as_measured_and_with_a_warning(tmp_path, rlprm):
    arms = {"a": (0.6, {"hardware": "fast", "training_seconds": 60}), "b": (0.6, {"hardware": "fast"})}
    results = results_of(tmp_path, arms, budget=("seconds", 100))
    assert "hardware" not in rlprm("report", results.path).out
    results.record(results.rows()[0].model_copy(update={"hardware": "slow", "training_seconds": 300}))
    printed = rlprm("report", results.path).out
    assert "They ran on: fast; slow." in printed and "did not get equal shares" in printed
    chart, _, table, warning = ablation_report(results).sections["Accuracy against cost"]
    assert table.rows[0][1].value == 2
    assert "different hardware" in warning and warning in chart.figure.axes[0].get_xlabel()


@pytest.mark.parametrize(
    ("seeds", "change", "caveat"),
    [
        ([3], {"status": "failed"}, "is provisional"),
        ([3], {"warm_start": "other"}, "different weights on seed(s) 3,"),
        ([2, 3], {"prms": "remade"}, "The runs of prm should have shared a PRM, and had 2"),
    ],
)
def test_the_finding_says_what_weakens_it(results, rlprm, seeds, change, caveat):
    assert caveat not in rlprm("report", results.path).out
    for row in results.rows():
        if row.arm == "prm" and row.seed in seeds:
            results.record(row.model_copy(update=change))
    assert caveat in rlprm("report", results.path).out


def test_a_prm_for_each_seed_is_no_fault(results):
    for row in results.rows():
        results.record(row.model_copy(update={"prms": f"prm-{row.seed}"}))
    assert not Analysis.of(results).remade_prms


@pytest.mark.parametrize(("name", "count"), [("p", None), ("{row.arm}", 2), ("{row.seed}", 4)])
def test_prms_are_counted_over_all_the_runs_that_should_share_one(tmp_path, name, count):
    results = results_of(
        tmp_path, dict.fromkeys(["prm", "placebo"], (0.6, {})), shared_prms=[["prm", "placebo", "later"]]
    )
    for row in results.rows():
        results.record(row.model_copy(update={"prms": name.format(row=row)}))
    assert Analysis.of(results).remade_prms == ({("prm", "placebo"): count} if count else {})
    (runs,) = ablation_report(results).sections["Runs"]
    assert len({row[-1] for row in runs.rows}) == (count or 1)


def test_an_arm_that_the_outline_does_not_list_is_checked_by_its_own_seeds(tmp_path):
    results = results_of(
        tmp_path, dict.fromkeys(["trained", "by_path"], (0.6, {"prms": "p"})), shared_prms=[["trained"]]
    )
    results.record(results.rows()[-1].model_copy(update={"prms": "retrained"}))
    assert Analysis.of(results).remade_prms == {("by_path",): 2}


def test_an_outline_of_format_1_gives_the_same_report(results, rlprm):
    printed, fields = rlprm("report", results.path).out, json.loads(results.outline_path.read_text())
    del fields["shared_prms"]
    results.outline_path.write_text(json.dumps(fields | {"format": 1}))
    assert rlprm("report", results.path).out == printed


def test_only_the_primary_contrast_goes_uncorrected(results):
    primary, *others = Analysis.of(results).contrasts
    assert (primary.arm, primary.rival, primary.p_value) == ("prm", "tree", primary.difference.p_value)
    assert [each.separates for each in others] == [False, True, True]
    assert min(each.p_value for each in others) == pytest.approx(3 * min(each.difference.p_value for each in others))


def test_the_finding_comes_first_and_names_stay_text_in_every_format(results, rlprm):
    assert rlprm("report", results.path).out.startswith("prm beats tree: +")
    folder = results.path.with_name("study_report")
    page = BeautifulSoup((folder / "report.html").read_text(), "lxml")
    assert page.p.text.startswith("prm beats tree") and HOSTILE in [cell.text for cell in page("td")]
    assert not page(["script", "link", "a"]) and all(image["src"].startswith("data:") for image in page("img"))
    assert len(page("img")) == 3
    header, *rows = csv.reader((folder / "arms.csv").read_text().splitlines())
    assert rows[3][0] == f"'{HOSTILE}" and float(rows[3][header.index("Points above outcome: high")]) < -0.2
    markdown = (folder / "report.md").read_text()
    assert "<script" not in markdown.replace("\\<", "") and "\\[a\\](b)" in markdown


def test_equal_arms_are_not_separated_and_an_unfinished_study_says_so(tmp_path, rlprm):
    results = results_of(tmp_path, {"a": (0.6, {}), "b": (0.6, {})})
    results.record(RunResult(arm="b", seed=3, status="failed", error="no memory"))
    printed = rlprm("report", results.path).out
    assert "cannot separate b from a" in printed and "over 3 seed(s)" in printed and "3 of 4, 1 failed" in printed


def test_the_figure_is_redrawn_byte_for_byte(results, rlprm, tmp_path):
    for name in ("one.svg", "two.svg"):
        rlprm("report", results.path, "--figure", tmp_path / name)
    assert (tmp_path / "one.svg").read_bytes() == (tmp_path / "two.svg").read_bytes()


def test_a_figure_comes_alone_unless_a_folder_is_named_too(results, rlprm, tmp_path):
    rlprm("report", results.path, "--figure", tmp_path / "alone.svg")
    assert not list(tmp_path.rglob("report.html"))
    rlprm("report", results.path, "--figure", tmp_path / "cost.svg", "--out", tmp_path / "pages")
    assert (tmp_path / "cost.svg").exists() and (tmp_path / "pages" / "report.html").exists()


def test_a_runs_page_shows_trees_evidence_and_diversity(recipe, rlprm, encoder_folder):
    rlprm("train", recipe, "--tree.chains", 2, "--output_dir", "out")
    records = [json.loads(line) for line in Path("out/rollouts.jsonl").read_text().splitlines()]
    records[0]["steps"][0] |= {"text": f"{HOSTILE}\ud83d", "advantage": -1}
    Path("out/rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    printed = rlprm("report", "out", "--diversity", "--prompts", 2, "--embedder", encoder_folder).out
    page = BeautifulSoup(Path("out/report/report.html").read_text(), "lxml")
    assert "accuracy went from" in printed and not page("script")
    assert len(page(class_="rollout")) == len(records) and len(page(class_="branch")) == len(records) // 2
    own_steps = sum(len(each["steps"]) - (each["fork"] or {"steps": 0})["steps"] for each in records)
    assert len(page(class_="step")) == own_steps and "grounded_prm's evidence" in page.text
    (step,) = [each for each in page(class_="step") if HOSTILE in each.text]
    assert "230 85 13 / 0.45" in step["style"]
    changes = json.loads(Path("out/diversity.json").read_text())["changes"]
    assert {(each["domain"], each["measure"].split(":")[0]) for each in changes} == {
        ("finance", kind) for kind in ("Lexical", "Syntactic", "Semantic", "Effective semantic")
    }


def test_what_cannot_be_reported_on(results, rlprm, tmp_path):
    assert "no such file" in rlprm("report", tmp_path / "nowhere", status=2).err
    assert "nothing to report on" in rlprm("report", tmp_path, status=2).err
    assert "must end in" in rlprm("report", results.path, "--figure", tmp_path / "a.doc", status=2).err
    results.record(RunResult(arm="tree", seed=0, correct="x00"))
    assert "does not cover 400 problems" in rlprm("report", results.path, status=2).err
    results.outline_path.write_text("{")
    assert "is damaged" in rlprm("report", results.path, status=2).err
