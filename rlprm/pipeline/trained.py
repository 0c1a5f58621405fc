"""Finding a policy's weights and settings, whether it is named as a recipe, a run, an export or a model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlprm.config.resolve import is_recipe
from rlprm.config.scorers import ScorerSpec
from rlprm.errors import UserError
from rlprm.files.yaml import read_yaml
from rlprm.pipeline.loading import NO_DATA, LoadedRecipe, load_recipe
from rlprm.pipeline.stages import check_prm, kept_prm, ready_prm
from rlprm.runs.folder import ANSWERS, RunFolder
from rlprm.scorers import sprm
from rlprm.scorers.saved import SETTINGS_FILE

logger = logging.getLogger(__name__)

EXPORTED = "rlprm.yaml"
"""The recipe in an export."""


def load_trained(
    source: str, overrides: Mapping[str, Any], resume: bool = False, with_data: bool = True
) -> LoadedRecipe:
    """`source` is a recipe, an export, a run's folder or one with weights inside it, or a model."""
    path, overrides = Path(source).expanduser().absolute(), {**overrides, "rlag": None}
    if is_recipe(source):
        return load_recipe(source, overrides, resume=resume)
    if (settings := path / EXPORTED).is_file():
        return load_recipe(str(settings), _in_export(settings) | overrides, resume=resume)
    if path.is_file():
        raise UserError(f"{source} is neither a model nor a recipe. Give questions with --data.")
    if not (run := RunFolder.around(path)):
        return load_recipe({"model": source, "data": {"train": NO_DATA}}, overrides, resume=resume)
    if not (run.path / ANSWERS).exists():
        if not (weights := path / "final" if run.path == path.resolve() else path).is_dir():
            raise UserError(f"{run.path} has no final/ yet. Name one of its checkpoints.")
        trained: dict[str, Any] = {"model": str(weights), "warm_start": None}
        if run.is_finished and not with_data and "system_prompt" in (summary := run.summary()):
            trained["system_prompt"] = summary["system_prompt"]  # which its rows may have had in place of the recipe's
        if overrides.get("data.eval"):  # its training is over, and cannot be kept apart from a new set
            trained["data.split_by"] = None
        if not with_data:
            trained |= {"data.train": NO_DATA, "data.validation": None, "data.eval": None}
        overrides = trained | overrides
    return load_recipe(str(run.recipe), overrides, run, resume)


def _in_export(settings: Path) -> dict[str, str]:
    """Overrides that make its paths whole, since a recipe's are looked for in the working folder first."""
    fields, found = read_yaml(settings), {}
    prm: dict[str, Any] = next((each["prm"] for each in fields.get("rewards", ()) if "prm" in each), {})
    search = (fields.get("tools") or {}).get("search", {})
    named = {"model": fields.get("model"), "tools.search.knowledge": search.get("knowledge")}
    named |= {f"rewards.prm.prm.{key}": prm.get(key) for key in ("path", "knowledge")}
    named |= {f"rewards.prm.prm.{key}.model": prm[key]["model"] for key in ("judge", "public") if key in prm}
    for key, name in named.items():
        if name and (own := settings.parent / name).exists():
            found[key] = str(own)
    return found


def scorer_of(job: LoadedRecipe, weights: str) -> ScorerSpec | None:
    """The recipe's PRM, as training last refreshed it; or else the policy's SPRM head, if it has one."""
    if (spec := job.recipe.scorer) is None:
        return ScorerSpec(path=weights) if Path(weights, sprm.FILE).is_file() else None
    refreshed = Path(weights, "rewards", next(iter(job.recipe.prms), ""))
    if spec.upkeep and (refreshed / SETTINGS_FILE).is_file():
        return ScorerSpec(path=str(refreshed), placement=spec.placement)
    if job.earlier and not (spec.is_ready_made or kept_prm(job, spec)):
        logger.warning("%s holds no copy of its PRM, and the cache has none.", job.earlier.path)
        return None
    check_prm(job, spec)
    return ready_prm(job, spec, weights)
