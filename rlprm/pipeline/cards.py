"""The model card of a trained policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlprm.pipeline.recipe import Recipe
from rlprm.pipeline.trainer_config import algorithm
from rlprm.runs.cards import shareable, write_card

_USAGE = """from transformers import pipeline

policy = pipeline("text-generation", FOLDER)"""
_LIMITS = (
    "It was rewarded as listed above, and nothing else about it has been checked. Right answers may come by wrong "
    "steps. Accuracy was measured with the system prompt above, and with any tools."
)


def write_policy_cards(run: Path, recipe: Recipe, summary: Mapping[str, Any]) -> None:
    """For final/, and for best/ if there is one."""
    method = "RLAG" if recipe.rlag else algorithm(recipe).upper()
    facts = {
        "Training data": ", ".join(shareable(each.source) for each in recipe.data.train),
        "Warm start": recipe.warm_start and f"on up to {recipe.warm_start.examples} gold solutions",
        "Rewards": not recipe.rlag and ", ".join(f"{each.name} (weight {each.weight:g})" for each in recipe.rewards),
        "Tools": "yes; see the run's recipe.yaml" if recipe.tools else None,
        "System prompt": recipe.system_prompt,
        "Seed": str(recipe.seed),
    }
    accuracies = "; ".join(f"{name}, {_accuracy(figures)}" for name, figures in summary["eval_sets"].items())
    own = {"final": {"Updates": summary["updates"], "Held-out accuracy, greedy": accuracies}}
    if best := summary.get("best"):
        chosen = f"{best['validation_accuracy']:.1%}, which is optimistic, since it was chosen for this"
        own["best"] = {"Updates": best["update"], "Validation accuracy": chosen}
    for name, results in own.items():
        write_card(run / name, f"A policy trained by {method}", recipe.model, facts | results, _USAGE, _LIMITS)


def _accuracy(figures: Mapping[str, Any]) -> str:
    low, high = figures["interval_after"]
    before = "" if figures["accuracy_before"] is None else f", from {figures['accuracy_before']:.1%}"
    return f"{figures['accuracy_after']:.1%} of {figures['eval_size']} (95% interval {low:.1%} to {high:.1%}){before}"
