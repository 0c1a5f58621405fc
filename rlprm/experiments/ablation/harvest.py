"""From a finished run's folder to its row."""

from collections.abc import Collection, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

from rlprm.experiments.ablation.ledger import to_bits
from rlprm.runs.folder import METRICS, PREDICTIONS, RunFolder

_COST = "seconds/devices"


def measurements(folder: RunFolder, known_prms: Collection[str] = ()) -> dict[str, Any]:
    """Costs come from the logs, which cover a resumed run's every launch exactly once."""
    summary, logs = folder.summary(), list(folder.read(METRICS))
    devices, one_off = summary["world_size"], summary["prm_seconds"].values()
    answers = {
        phase: [row["correct"] for row in folder.read(PREDICTIONS) if row["phase"] == phase]
        for phase in ("before", "after")
    }
    curve = list(_curve(logs))
    updates = [row for row in logs if _COST in row]
    return {
        "accuracy": _share(answers["after"]),
        "accuracy_before": _share(answers["before"]),
        "validation": curve[-1][2] if curve else None,
        **{key: summary[key] for key in ("updates", "sampled_tokens", "scorer_tokens")},
        "training_seconds": round(sum(row[_COST] for row in updates), 1),
        "scoring_seconds": round(
            sum(row[_COST] * row.get("seconds/scoring", 0) / row["step_time"] for row in updates), 1
        ),
        "labelling_seconds": round(sum(stages.get("labels", 0) for stages in one_off), 1),
        "prm_seconds": round(sum(stages.get("prm", 0) for stages in one_off), 1),
        "prms": " ".join(_prm_identity(Path(path), known_prms) for path in summary["prms"].values() if path),
        "warm_start": _weights_digest(Path(summary["starting_policy"])),
        "hardware": f"{devices} x {summary['device']}",
        "stalled": summary.get("stalled") or "",
        "curve": curve,
        "correct": to_bits(answers["after"]) if answers["after"] else "",
    }


def _curve(logs: list[dict[str, Any]]) -> Iterator[tuple[int, float, float]]:
    tokens, seconds, last = 0, 0.0, None
    for row in logs:
        tokens, seconds = row.get("sampled_tokens", tokens), seconds + row.get(_COST, 0)
        if "eval_accuracy" in row and row["update"] != last:  # a resumed run validates on starting, again
            last = row["update"]
            yield int(tokens), round(seconds, 1), round(row["eval_accuracy"], 4)


def _share(flags: list[bool]) -> float | None:
    return round(sum(flags) / len(flags), 6) if flags else None


def _prm_identity(prm: Path, known: Collection[str]) -> str:
    """Its folder's name changes when the same PRM is made again, so it serves only where rows have it already."""
    return _weights_digest(prm) if prm.name not in known and any(prm.glob("*.safetensors")) else prm.name


def _weights_digest(model: Path) -> str:
    """Of the end of each file, which any training changes."""
    digest = sha256()
    for file in sorted(model.glob("*.safetensors")):
        with file.open("rb") as weights:
            weights.seek(max(file.stat().st_size - 2**24, 0))
            digest.update(weights.read())
    return f"x{digest.hexdigest()[:8]}"
