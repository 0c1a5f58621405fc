"""How `rlprm prm eval` and `rlprm prm score` show their results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.metrics.steps import Figures
from rlprm.types import Trace, Verdict


def describe_figures(figures: Figures) -> str:
    lines = [f"{figures['traces']} traces; {figures['steps']} steps scored, {figures['wrong_steps']} of them wrong"]
    lines[0] += f"; {figures['unscored_steps']} steps have no score" * bool(figures["unscored_steps"])
    lines += [f"  {name:6} {_figure(figures, name.lower())}" for name in ("F1", "AUROC", "ECE", "Brier")]
    if figures.get("compared_with_labels"):
        share, count = figures["agreement_with_labels"], figures["compared_with_labels"]
        lines.append(f"The sheet agrees with the file's labels on {share:.0%} of {count} steps.")
    for key in ("domain", "generator", "error"):
        slices = figures[f"by_{key}"]
        lines += [f"By {key}:"] * (len(slices) > 1)
        for name, own in slices.items() if len(slices) > 1 else ():
            other = f"caught {own['caught']:.0%}" if key == "error" else f"F1 {_figure(own, 'f1')}"
            lines.append(f"  {printable(name):28} {own['wrong_steps']:5} wrong  AUROC {_figure(own, 'auroc')}  {other}")
    return "\n".join(lines)


def describe_verdict(trace: Trace, verdict: Verdict | None) -> str:
    lines = [printable(trace.query.asked)]
    for index, step in enumerate(trace.steps):
        score = verdict.scores[index] if verdict else None
        lines.append(f"  {'  - ' if score is None else f'{score:.2f}'}  {printable(step)}")
        if verdict and verdict.critiques and verdict.critiques[index]:
            lines.append(f"          critique: {printable(verdict.critiques[index])}")
        for passage in verdict.evidence[index] if verdict and verdict.evidence else ():
            lines.append(f"          [{printable(passage.id)}] {printable(passage.text)}")
    if verdict and verdict.trajectory is not None:
        lines.append(f"  {verdict.trajectory:.2f}  (the whole trace)")
    return "\n".join(lines)


def plot_reliability(bins: Sequence[Mapping[str, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5, 5.5), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    scores = [each["score"] for each in bins]
    curve.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    curve.plot(scores, [each["right"] for each in bins], "o-", label="measured")
    curve.set(ylabel="Share of steps that are right", title="Reliability")
    curve.legend(loc="upper left")
    counts.bar(scores, [each["steps"] for each in bins], width=0.04)
    counts.set(xlabel="Score", ylabel="Steps")
    try:
        figure.savefig(file, dpi=150)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write the plot to {file}: {error}. Name a .png, .svg or .pdf file.") from None


def _figure(figures: Figures, name: str) -> str:
    if figures[name] is None:
        return "undefined"
    interval = figures[f"{name}_interval"]
    return f"{figures[name]:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
