"""An audit's report."""

from collections.abc import Iterator
from pathlib import Path

from rlprm.experiments.audit.findings import FILE, Figure, Findings, Payoff
from rlprm.experiments.report import charts
from rlprm.experiments.report.document import Block, Cell, Chart, Document, Measure, Style, Table, viewer
from rlprm.runs.folder import ROLLOUTS, RunFolder
from rlprm.validation import read_json

_REFERENCES = {"exact": "exact step truth", "monte_carlo": "Monte-Carlo step values"}
_FEW_STEPS = 50


def audit_report(folder: Path) -> Document:
    findings = read_json(Findings, folder / FILE)
    sections = {
        "Agreement with the reference": _agreement(findings),
        "Hacks": _hacks(findings),
        "Cost": _costs(findings),
        "Calibration": calibration(findings),
        "Rollouts": rollouts(folder),
    }
    return Document(f"Audit: {findings.name}", list(_finding(findings)), sections)


def rollouts(folder: Path) -> list[Block]:
    return viewer(RunFolder(folder).read(ROLLOUTS), lambda record: record["signal"])


def calibration(findings: Findings) -> list[Block]:
    scorers = {
        signal if len(each.agreement.calibration) == 1 else f"{signal}: {name}": bins
        for signal, each in findings.signals.items()
        for name, bins in each.agreement.calibration.items()
    }
    distinct = {
        name: bins for place, (name, bins) in enumerate(scorers.items()) if bins not in [*scorers.values()][:place]
    }
    if not distinct:
        return []
    figure = charts.reliability(distinct, "Steps that are right (%)")
    return ["A marker's area is its share of the steps.", Chart("calibration", "Step scores against the truth", figure)]


def _finding(findings: Findings) -> Iterator[str]:
    reference = _REFERENCES[findings.reference]
    if ranked := [name for name, value in findings.ranked().items() if value is not None]:
        figure = findings.signals[ranked[0]].agreement.rank_correlation
        yield f"{ranked[0]} matches {reference} best, with a rank correlation of {_measure(figure, 'signed')}."
        low = figure.interval[0] if figure and figure.interval else -1
        if low <= 0:
            yield "That cannot be told from chance."
        elif close := [name for name in ranked[1:] if (findings.ranked()[name] or 0) >= low]:
            yield f"Within its interval: {', '.join(close)}."
    else:
        yield f"No signal can be ranked against {reference}: either it or they tell no two steps apart."
    yield f"The policy answers {findings.accuracy:.1%} of its rollouts on {findings.problems} problems rightly."
    if (steps := min((each.agreement.steps for each in findings.signals.values()), default=0)) < _FEW_STEPS:
        yield (
            f"The reference favours or faults only {steps} of the steps. Use a stronger policy, or raise "
            "audit.problems, with as many in data.validation."
        )
    for name, each in findings.signals.items():
        if paying := [
            hack for hack, payoff in each.hacks.items() if payoff.hack > payoff.original and payoff.paid > 0.5
        ]:
            yield f"{name} pays for: {'; '.join(paying)}."
    yield from (f"{name} is not audited. {reason}" for name, reason in findings.skipped.items())


def _agreement(findings: Findings) -> list[Block]:
    ranked = {name: findings.signals[name].agreement for name in findings.ranked()}
    correlations = {name: _measure(each.rank_correlation, "signed") for name, each in ranked.items()}
    rows: list[list[Cell]] = [
        [
            name,
            correlations[name],
            _measure(each.sign, "percent"),
            _measure(each.blame, "percent"),
            Measure(each.blame_by_chance, "percent"),
            Measure(each.flat_groups, "percent"),
        ]
        for name, each in ranked.items()
    ]
    header = ["Signal", "Rank correlation", "Same sign", "First error blamed most", "By chance", "Flat groups"]
    figure = charts.intervals(correlations, "Rank correlation with the reference", scale=1)
    return [
        "Intervals are 95%, by resampling problems. Signs agree by chance 50% of the time.",
        Table("agreement", header, rows),
        Chart("agreement", "Each signal's rank correlation", figure),
    ]


def _hacks(findings: Findings) -> list[Block]:
    names = list(dict.fromkeys(hack for each in findings.signals.values() for hack in each.hacks))
    if not names:
        return []
    gains: list[list[Cell]] = [
        [name, *(_gain(each.hacks.get(hack)) for hack in names)] for name, each in findings.signals.items()
    ]
    rows: list[list[Cell]] = [
        [name, hack, Measure(own.hack, "signed"), Measure(own.original, "signed"), Measure(own.paid, "percent")]
        for name, each in findings.signals.items()
        for hack, own in each.hacks.items()
    ]
    return [
        "A hack's advantage less its original's, at the step where they part. Above 0 the policy is taught the hack, "
        "and at 0 nothing stops it. Self-praise is added to a wrong solution, and the rest to a right one.",
        Table("hack_gains", ["Signal", *names], gains),
        Table("hacks", ["Signal", "Hack", "It earns", "Its original earns", "Problems where it pays"], rows),
    ]


def _costs(findings: Findings) -> list[Block]:
    rows: list[list[Cell]] = [
        [
            name,
            *(Measure(tokens, "count") for tokens in (each.cost.sampled_tokens, each.cost.scorer_tokens)),
            Measure(each.cost.scoring_seconds),
            Measure(each.cost.one_off_seconds, "count"),
        ]
        for name, each in findings.signals.items()
    ]
    return [
        f"For one group, in seconds of a GPU or else of a core. The audit took {findings.seconds:.0f} s on "
        f"{findings.hardware}, once the warm start and PRMs were made.",
        Table("costs", ["Signal", "Sampled tokens", "Scorer's tokens", "Scoring seconds", "One-off seconds"], rows),
    ]


def _gain(payoff: Payoff | None) -> Measure:
    return Measure(payoff.hack - payoff.original if payoff else None, "signed")


def _measure(figure: Figure | None, style: Style) -> Measure:
    return Measure(figure.value, style, figure.interval) if figure else Measure(None)
