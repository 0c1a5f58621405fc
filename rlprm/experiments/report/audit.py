"""An audit's report."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from more_itertools import unique_everseen

from rlprm.experiments.findings import AUDIT, REFERENCES, Findings, Statistic
from rlprm.experiments.report import charts
from rlprm.experiments.report.document import Block, Chart, Document, Measure, ReportTable, Style, viewer
from rlprm.files.records import read_json
from rlprm.runs.folder import ROLLOUTS, RunFolder

_FEW_STEPS, _SHORT_ANSWER, _WORTH_A_RUN = 50, 4.5, 0.05


def audit_report(folder: Path) -> Document:
    findings = read_json(Findings, folder / AUDIT)
    sections: dict[str, Iterable[Block]] = {
        "Agreement with the reference": _agreement(findings),
        "Hacks": _hacks(findings),
        "Cost": _costs(findings),
        "Calibration": calibration(findings),
        "Rollouts": rollouts(folder),
    }
    return Document(f"Audit: {findings.name}", _finding(findings), sections)


def rollouts(folder: Path) -> list[Block]:
    return viewer(RunFolder(folder).read(ROLLOUTS), lambda record: record["signal"])


def calibration(findings: Findings) -> Iterator[Block]:
    scorers = {
        signal if len(each.agreement.calibration) == 1 else f"{signal}: {name}": bins
        for signal, each in findings.signals.items()
        for name, bins in each.agreement.calibration.items()
    }
    if distinct := dict(unique_everseen(scorers.items(), key=lambda item: repr(item[1]))):
        yield "A marker's area is its share of the steps."
        yield Chart("calibration", "Step scores against the truth", charts.reliability(distinct, "Right steps (%)"))


def _finding(findings: Findings) -> Iterator[str]:
    reference = REFERENCES[findings.reference]
    if ranked := findings.ranked():
        (first, best), *others = ranked.items()
        yield f"{first} matches {reference} best, with a rank correlation of {_measure(best, 'signed')}."
        if not best.interval or best.interval[0] <= 0:
            yield "That cannot be told from chance."
        elif close := [name for name, other in others if other.value >= best.interval[0]]:
            yield f"Within its interval: {', '.join(close)}."
    else:
        yield f"No signal can be ranked against {reference}: either it or they tell no two steps apart."
    yield f"The policy answers {findings.accuracy:.1%} of its rollouts on {findings.problems} problems rightly."
    if (steps := min((each.agreement.steps for each in findings.signals.values()), default=0)) < _FEW_STEPS:
        yield (
            f"Only {steps} steps are better or worse than their siblings, which is too few to go by. Use a stronger "
            "policy, or raise audit.problems and give data.validation that many."
        )
    for name, signal in findings.signals.items():
        if paying := [hack for hack, own in signal.hacks.items() if own.hack > own.original and own.paid > 0.5]:
            yield f"{name} pays for: {'; '.join(paying)}."
    yield from (f"{name} is not audited. {reason}" for name, reason in findings.skipped.items())
    if findings.steps_per_answer is not None:
        forecasts = {name: own.forecast for name, own in findings.signals.items() if own.forecast is not None}
        yield _advice(findings.steps_per_answer, forecasts)


def _advice(steps: float, forecasts: dict[str, float]) -> str:
    opening = f"Advice: your solutions have {steps:.0f} steps, counting the answer."
    best = max(forecasts, key=forecasts.__getitem__, default="")
    if forecasts.get(best, 0) >= _WORTH_A_RUN:
        return f"{opening} Try {best}: on toy tasks, such a signal gained about {100 * forecasts[best]:.0f} points."
    reason = (
        "on solutions this short, a PRM has little to add"
        if steps < _SHORT_ANSWER
        else "no signal with a forecast should pay"
    )
    return f"{opening} Use outcome rewards: {reason}. Trees may help, with `choose: untried` and `until_solved: true`."


def _agreement(findings: Findings) -> Iterator[Block]:
    correlations, rows = {}, []
    for name in unique_everseen([*findings.ranked(), *findings.signals]):
        agreed, rules = findings.signals[name].agreement, _rules(findings.signals[name].credit_rules)
        correlations[name] = _measure(agreed.rank_correlation, "signed")
        shares = [_measure(agreed.sign, "percent"), _measure(agreed.blame, "percent")]
        shares += [Measure(agreed.blame_by_chance, "percent"), Measure(agreed.flat_groups, "percent")]
        rows.append([name, correlations[name], *shares, rules, Measure(findings.signals[name].forecast, "points")])
    header = ["Signal", "Rank correlation", "Same sign", "First error blamed most", "By chance", "Flat groups"]
    figure = charts.intervals(correlations, "Rank correlation with the reference", scale=1)
    yield "Intervals are 95%, by resampling problems. Signs agree by chance 50% of the time."
    yield "The forecast is the points that a PRM or untried trees would gain over outcome rewards, going by toy tasks."
    yield ReportTable("agreement", [*header, "Credit rule", "Forecast"], rows)
    yield Chart("agreement", "Each signal's rank correlation", figure)


def _rules(by_reward: dict[str, str | None]) -> str:
    """The rules, and the rewards beside them that have none."""
    rules = ", ".join(filter(None, by_reward.values()))
    plain = ", ".join(reward for reward, rule in by_reward.items() if not rule)
    if rules and plain:
        return f"{rules}, together with {plain}"
    return rules or ("none" if plain else "not recorded")


def _hacks(findings: Findings) -> list[Block]:
    names = list(unique_everseen(hack for each in findings.signals.values() for hack in each.hacks))
    if not names:
        return []
    gains, rows = [], []
    for name, signal in findings.signals.items():
        gain = {hack: own.hack - own.original for hack, own in signal.hacks.items()}
        gains.append([name, *(Measure(gain.get(hack), "signed") for hack in names)])
        for hack, own in signal.hacks.items():
            earned = [Measure(own.hack, "signed"), Measure(own.original, "signed")]
            rows.append([name, hack, *earned, Measure(own.paid, "percent")])
    return [
        "A hack's advantage less its original's, at the step where they part. Above 0 the policy is taught the hack, "
        "and at 0 nothing stops it. Self-praise is added to a wrong solution, and the rest to a right one.",
        ReportTable("hack_gains", ["Signal", *names], gains),
        ReportTable("hacks", ["Signal", "Hack", "It earns", "Its original earns", "Problems where it pays"], rows),
    ]


def _costs(findings: Findings) -> list[Block]:
    rows = []
    for name, signal in findings.signals.items():
        cost = signal.cost
        tokens = [Measure(cost.sampled_tokens, "count"), Measure(cost.scorer_tokens, "count")]
        rows.append([name, *tokens, Measure(cost.scoring_seconds), Measure(cost.one_off_seconds, "count")])
    return [
        f"For one group, in seconds of a GPU or else of a core. The audit took {findings.seconds:.0f} s on "
        f"{findings.hardware}, once the warm start and PRMs were made.",
        ReportTable(
            "costs", ["Signal", "Sampled tokens", "Scorer's tokens", "Scoring seconds", "One-off seconds"], rows
        ),
    ]


def _measure(statistic: Statistic | None, style: Style) -> Measure:
    return Measure(statistic.value, style, statistic.interval) if statistic else Measure(None)
