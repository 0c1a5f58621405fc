"""What a training run records, in its folder and in W&B."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from rlprm.pipeline.cards import write_policy_cards
from rlprm.pipeline.recipe import Recipe
from rlprm.pipeline.results import describe_results
from rlprm.pipeline.trainer_config import trackers
from rlprm.runs.folder import RunFolder
from rlprm.runs.tracking import Tracker, start_wandb

_LIBRARIES = ("rlprm", "torch", "trl", "transformers", "accelerate", "peft")
_NO_RESULTS = {"accuracy_before": None, "accuracy_after": None, "eval_size": 0}


@dataclass(frozen=True)
class Logbook:
    """For the main process alone."""

    recipe: Recipe
    folder: RunFolder
    tracker: Tracker
    wandb_run: Any

    @classmethod
    @contextmanager
    def open(cls, recipe: Recipe, folder: RunFolder) -> Iterator[Self]:
        with ExitStack() as cleanup:
            wandb_run = None
            if "wandb" in trackers(recipe):
                name, config = recipe.trainer.get("run_name") or folder.path.name, recipe.model_dump(mode="json")
                wandb_run = cleanup.enter_context(start_wandb(folder, recipe.wandb, name, config))
            yield cls(recipe, folder, Tracker(folder, wandb_run), wandb_run)

    def conclude(
        self, results: Mapping[str, Mapping[str, Any]], facts: Mapping[str, Any], manner: str = "greedy"
    ) -> str:
        """Writes the cards and the summary, which marks the run as finished. Returns the report for the terminal."""
        first = next(iter(results.values()), _NO_RESULTS)
        summary = {**first, "eval_sets": results, **facts, "versions": {name: version(name) for name in _LIBRARIES}}
        write_policy_cards(self.folder.path, self.recipe, summary)
        self.folder.write_summary(summary)
        if self.wandb_run is not None:
            self.wandb_run.summary.update(summary)
        lines = [*describe_results(results, manner), facts.get("stalled"), f"Results: {self.folder.path}"]
        return "\n".join([*filter(None, lines), *self._wandb_line()])

    def _wandb_line(self) -> list[str]:
        if (run := self.wandb_run) is None or run.disabled:
            return []
        return [f"W&B: offline; upload with `wandb sync {Path(run.dir).parent}`" if run.offline else f"W&B: {run.url}"]
