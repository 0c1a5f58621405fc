"""The model card of a trained PRM."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlprm.runs.cards import write_card
from rlprm.scorers.saved import SavedPrm
from rlprm.types import LabelledTrace

_USAGE = """import rlprm

trace = rlprm.Trace(rlprm.Query("The question"), ("The first step", "The second step"))
(verdict,) = rlprm.load_scorer(FOLDER).score([trace])"""
_LIMITS = (
    "A score is the chance that a step would be labelled right in the way that the training data was. Before trusting "
    "it, measure it on your policy's own rollouts with `rlprm prm eval` or `rlprm audit`. The folder holds the text of "
    "any knowledge base, so sharing it shares those documents."
)


def write_prm_card(folder: Path, base: str, traces: Sequence[LabelledTrace]) -> None:
    saved = SavedPrm.read(folder)
    labels, passages = Counter(label for each in traces for label in each.labels), len(saved.knowledge())
    labellings = (each.about.get("labelling") for each in traces)
    facts = {
        "Kind": saved.kind,
        "Training data": f"{len(traces):,} traces; {labels[True]:,} steps labelled right and {labels[False]:,} wrong",
        "Labelled by": ", ".join(sorted({str(own.get("method")) for own in labellings if isinstance(own, dict)})),
        "Knowledge base": f"{passages:,} passages" if passages else "none",
    }
    write_card(folder, "A process reward model", base, facts, _USAGE, _LIMITS)
