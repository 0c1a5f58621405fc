"""An ablation's report."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.stats import spearmanr

from rlprm.experiments.ablation.results import Analysis, Contrast, ResultsFile, RunResult, from_bits, unpaired_seeds
from rlprm.experiments.findings import AUDIT, Findings
from rlprm.experiments.report import charts
from rlprm.experiments.report.audit import calibration, rollouts
from rlprm.experiments.report.document import Block, Chart, Document, Measure, ReportTable
from rlprm.files.records import read_json
from rlprm.metrics.estimates import Estimate

_MIXED_HARDWARE = "The runs were on different hardware, so their costs compare only roughly."


def ablation_report(results: ResultsFile) -> Document:
    study, trials = Analysis.of(results), results.trials.rows()
    sections: dict[str, Iterable[Block]] = {}
    if study.finished:
        sections["Accuracy"] = _accuracy(study)
        sections["Learning curves"] = _curves(study)
        sections["Differences"] = _differences(study) if study.contrasts else []
        sections["Accuracy against cost"] = _costs(study)
        sections["Slices"] = _slices(study)
    if (results.audit / AUDIT).exists():
        findings = read_json(Findings, results.audit / AUDIT)
        sections["What the audit predicted"] = _prediction(study, findings)
        sections["Calibration, in the audit"] = calibration(findings)
        sections["Rollouts, from the audit"] = rollouts(results.audit)
    sections |= {"Runs": _runs(study), "Tuning": _tuning(trials)}
    finding = list(_finding(study))
    if uneven := sorted({row.arm for row in trials if row.status == "failed"}):
        finding.append(f"These had less tuning than the rest, since a trial failed: {', '.join(uneven)}.")
    return Document(f"Ablation: {study.outline.name}", finding, sections)


def _finding(study: Analysis) -> Iterator[str]:
    outline, contrasts = study.outline, study.contrasts
    primary, others = [each for each in contrasts if each.is_primary], [e for e in contrasts if not e.is_primary]
    yield from map(_verdict, primary or others[:1] * (len(others) == 1))
    if len(contrasts) > 1:
        gaps = [each.difference.detectable for each in others if each.difference.detectable]
        if called := [f"{each.arm} ({_points(each.difference)})" for each in others if each.separates]:
            yield f"These differ from {outline.baseline}, after Holm's correction: {', '.join(called)}."
        elif gaps:
            yield (
                f"After Holm's correction, no arm is separated from {outline.baseline}. Even without it, a gap under "
                f"{100 * min(gaps):.1f} points would often be missed."
            )
        else:
            yield f"No arm has been tested against {outline.baseline}: that takes two seeds, and some variance."
    elif not contrasts:
        yield "No two arms have finished the same seed yet."
    yield from _caveats(study)
    unit, amount = outline.budget
    yield f"Each run trains {outline.model} for {amount:,.0f} {unit}, and answers {outline.problems:,} problems."


def _caveats(study: Analysis) -> Iterator[str]:
    outline = study.outline
    if unfinished := outline.run_count - len(study.rows) + len(study.failed):
        yield f"The study is incomplete: {unfinished} run(s) have no result, and {len(study.failed)} failed."
    if stalled := [f"{row.arm} seed {row.seed}" for row in study.rows if row.stalled]:
        yield f"These runs had nothing to learn from, and stopped before their budget was spent: {', '.join(stalled)}."
    called = [each for each in study.contrasts if each.separates]
    if any(each.seeds < len({*outline.seeds[each.arm]} & {*outline.seeds[each.rival]}) for each in called):
        yield "A gap called before all its seeds are in is provisional: each early look adds a chance of a false one."
    if seeds := unpaired_seeds(study.rows):
        yield f"Arms began from different weights on seed(s) {', '.join(map(str, seeds))}, which weakens the pairing."
    for arms, count in study.remade_prms.items():
        yield f"The runs of {', '.join(arms)} should have shared a PRM, and had {count} versions: that can make a gap."
    if len(study.hardware) > 1:
        yield f"{_MIXED_HARDWARE} They ran on: {'; '.join(study.hardware)}."
        if outline.budget[0] == "seconds":
            yield "The budget is in seconds, so they did not get equal shares."


def _verdict(contrast: Contrast) -> str:
    difference = contrast.difference
    gap = f"{_points(difference)} points, over {contrast.seeds} seed(s)"
    if difference.detectable is None:
        return f"{contrast.arm} against {contrast.rival}: {gap}. With no variance to measure, there is no test."
    power = f"A study like this finds a gap of {100 * difference.detectable:.1f} points four times in five."
    if contrast.separates:
        return f"{contrast.arm} {'beats' if difference.mean > 0 else 'loses to'} {contrast.rival}: {gap}. {power}"
    return f"The study cannot separate {contrast.arm} from {contrast.rival}: {gap}. {power}"


def _accuracy(study: Analysis) -> list[Block]:
    rows = []
    baseline = study.outline.baseline
    for arm, seeds in study.outline.seeds.items():
        done, failed = len(study.finished.get(arm, ())), sum(row.arm == arm for row in study.failed)
        progress = f"{done} of {len(seeds)}" + f", {failed} failed" * bool(failed)
        is_paired = arm != baseline and study.shared_seeds(arm, baseline)
        gap = _points(study.difference(arm, baseline)) if is_paired else Measure(None)
        rows.append([arm, progress, _percent(study.accuracy(arm)) if done else Measure(None), gap])
    measured = study.on_seeds_of([baseline])  # Only its runs evaluate the warm start.
    coverage = "" if measured.seeds == study.seeds else f" ({_seeds(measured)})"
    start = Measure(measured.accuracy_before, "percent")
    before = "" if start.value is None else f"; {start} before RL{coverage}"
    return [
        f"Greedy, on held-out problems{before}. Intervals are 95%, and allow for the choice of both seeds and "
        "problems. Differences are paired, so they can be the more precise.",
        *([] if study.is_even else ["Means, curves and slices do not compare between arms with different seeds."]),
        ReportTable("arms", ["Arm", "Seeds", "Accuracy", f"Points above {baseline}"], rows),
    ]


def _curves(study: Analysis) -> Iterator[Block]:
    lines = {}
    for arm in study.finished:
        if (points := study.curves(arm)).size:
            tokens, _, accuracy = points.T
            lines[arm] = np.transpose([tokens.mean(1), accuracy.mean(1), accuracy.min(1), accuracy.max(1)])
    if lines:
        yield "Lines are means, and bands span the seeds."
        yield Chart("curves", "Validation accuracy in training", charts.curves(lines, "Validation accuracy (%)"))


def _differences(study: Analysis) -> Iterator[Block]:
    gaps, rows = {}, []
    for each in study.contrasts:
        gaps[f"{each.arm} - {each.rival}"] = gap = _points(each.difference)
        test = [Measure(each.p_value, "p"), Measure(each.difference.detectable, "points")]
        verdict = ("differ" if each.separates else "not separated") + " (primary)" * each.is_primary
        rows.append([each.arm, each.rival, Measure(each.seeds, "count"), gap, *test, verdict])
    yield "Each p but the primary one has Holm's correction. Intervals and detectable gaps have none."
    yield Chart("differences", "Paired differences", charts.intervals(gaps, "Difference in accuracy (points)"))
    yield ReportTable("differences", ["Arm", "Against", "Seeds", "Points", "p", "Detectable gap", "Verdict"], rows)


def _costs(study: Analysis) -> list[Block]:
    rows, prices, common = [], {}, study.on_seeds_of(study.finished)
    for arm in study.finished:
        columns = ("training_seconds", "scoring_seconds", "labelling_seconds", "prm_seconds")
        training, scoring, labelling, prm = (study.mean(arm, column) / 60 for column in columns)
        prices[arm] = charts.Price(training + labelling + prm, training + study.amortised_seconds(arm) / 60)
        minutes, reached = map(Measure, (training, scoring, labelling, prm, *prices[arm])), common.to_target(arm)
        rows.append([arm, *minutes, Measure(reached.tokens if reached else None, "count")])
    header = ["Arm", "RL", "Of which scoring", "Labelling", "PRM training", "One run in all", "Spread over its runs"]
    warning = [_MIXED_HARDWARE] if len(study.hardware) > 1 else []
    x_label = "Total cost of a run (device-minutes; hollow: with the PRM's cost shared by its runs)"
    figure = charts.accuracy_against_cost(_panels(study, common), prices, "\n".join([x_label, *warning]))
    return [
        Chart("cost", "Held-out accuracy against total cost", figure),
        f"Costs are in minutes of a GPU, or else of a core. The target is {Measure(common.target, 'percent')} on "
        f"validation, read off each arm's mean curve ({_seeds(common)}); n/a means that it was not reached.",
        ReportTable("costs", [*header, "Tokens to the target"], rows),
        *warning,
        *_paybacks(study),
    ]


def _panels(study: Analysis, common: Analysis) -> list[charts.Panel]:
    """The seeds that all arms share, and above them those of the first contrast, if it has more."""
    views = [study.on_seeds_of([each.arm, each.rival]) for each in study.contrasts[:1]]
    by_title = {_seeds(view).capitalize(): view for view in [*views, common]}
    return [
        charts.Panel(title, {arm: _percent(view.accuracy(arm)) for arm in view.finished}, view.accuracy_before)
        for title, view in by_title.items()
    ]


def _paybacks(study: Analysis) -> Iterator[str]:
    for contrast in study.contrasts:
        pair = [contrast.arm, contrast.rival]
        with_baseline = [*pair, study.outline.baseline]  # Its runs give the target, and where each curve starts.
        race = study.on_seeds_of(with_baseline if study.shared_seeds(*with_baseline) else pair)
        if any(race.mean(arm, "one_off_seconds") for arm in pair):
            terms = "" if study.is_even or not race.target else f" ({Measure(race.target, 'percent')}, {_seeds(race)})"
            yield f"{_break_even(race, contrast)}{terms}."


def _break_even(study: Analysis, contrast: Contrast) -> str:
    rival, arm = sorted((contrast.rival, contrast.arm), key=lambda each: study.mean(each, "one_off_seconds"))
    own, other = study.to_target(arm), study.to_target(rival)
    if not any(each and each.tokens for each in (own, other)):
        return f"When {arm} breaks even against {rival} cannot be computed: it needs a target that RL climbs to"
    if runs := study.break_even(arm, rival):
        return f"Against {rival}, {arm} breaks even after {runs:,} run(s) to the target"
    if own and not other:
        return f"{arm} reaches the target and {rival} does not, so their costs cannot be set against each other"
    return f"Against {rival}, {arm} does not break even: it saves no time on the way to the target"


def _slices(study: Analysis) -> list[Block]:
    outline = study.outline
    rows = [[arm, *(_percent(study.accuracy(arm, s)) for s in outline.slices)] for arm in study.finished]
    for each in filter(lambda each: each.is_primary, study.contrasts):
        gaps = (_points(study.difference(each.arm, each.rival, name)) for name in outline.slices)
        rows.append([f"{each.arm} - {each.rival}", *gaps])
    header = [f"{name} ({from_bits(bits, outline.problems).sum()})" for name, bits in outline.slices.items()]
    return ["Exploratory, with no correction.", ReportTable("slices", ["Arm", *header], rows)] if header else []


def _prediction(study: Analysis, findings: Findings) -> list[Block]:
    audited = {arm: correlation.value for arm, correlation in findings.ranked().items() if arm in study.finished}
    common = study.on_seeds_of(audited)
    accuracies = [common.accuracy(arm).mean for arm in audited]
    if min(len(set(accuracies)), len(set(audited.values()))) < 3:
        return []
    rows = [[arm, Measure(audited[arm], "signed"), _percent(common.accuracy(arm))] for arm in audited]
    correlation = spearmanr(list(audited.values()), accuracies).statistic
    return [
        f"Over {len(audited)} arms ({_seeds(common)}), the audit's order and the study's have a rank correlation of "
        f"{correlation:+.2f}.",
        ReportTable("prediction", ["Arm", "Agreement in the audit", "Accuracy in the study"], rows),
    ]


def _runs(study: Analysis) -> list[Block]:
    rows = []
    for row in sorted(study.rows, key=lambda row: (list(study.outline.seeds).index(row.arm), row.seed)):
        measures = [Measure(row.accuracy, "percent"), Measure(row.sampled_tokens, "count")]
        ran_on = row.hardware if row.status == "finished" else f"Failed. {row.error}"
        rows.append([row.arm, str(row.seed), *measures, _tuned(row), ran_on, row.prms])
    header = ["Arm", "Seed", "Accuracy", "Sampled tokens", "Tuned", "Ran on", "Digest of its PRM"]
    return [ReportTable("runs", header, rows)] if rows else []


def _tuning(trials: list[RunResult]) -> list[Block]:
    rows = [[row.arm, _tuned(row), Measure(row.validation, "percent"), row.error] for row in trials]
    return [ReportTable("tuning", ["Arm", "Tried", "Validation accuracy", "Error"], rows)] if rows else []


def _seeds(study: Analysis) -> str:
    if not study.is_even:
        return "each arm on its own seeds"
    return f"seed{'s' * (len(study.seeds) > 1)} {', '.join(map(str, study.seeds))}"


def _tuned(row: RunResult) -> str:
    return ", ".join(f"{key} {value}" for key, value in row.tuned.items())


def _percent(estimate: Estimate) -> Measure:
    interval = estimate.interval and (max(estimate.interval[0], 0), min(estimate.interval[1], 1))
    return Measure(estimate.mean, "percent", interval)


def _points(estimate: Estimate) -> Measure:
    return Measure(estimate.mean, "points", estimate.interval)
