"""Which of a design's runs train the very same PRMs, so that a report can tell when one was made again."""

import json

from rlprm.config.recipe import Recipe
from rlprm.config.rewards import PrmSpec
from rlprm.experiments.ablation.design import Design, Run
from rlprm.labelling.labeller import LabelSettings
from rlprm.pipeline.labels import labelling_inputs


def shared_prms(design: Design) -> list[list[str]]:
    """Sets of arms. An arm whose PRMs depend on its tuning stands alone, since others may choose otherwise."""
    arms_by_origin: dict[tuple[str, str], list[str]] = {}
    for arm, (seeds, _) in design.arms.items():
        recipes = (design.recipe(Run(arm, seeds[0]), point) for point in design.tuning_points or [{}])
        origin, *others = origins = set(map(_origin, recipes))
        if all(origins):
            arms_by_origin.setdefault((origin, arm if others else ""), []).append(arm)
    return list(arms_by_origin.values())


def _origin(recipe: Recipe) -> str:
    """Empty if it trains no PRM, or one for each seed."""
    prms = [spec.prm for spec in recipe.rewards if spec.prm]
    if all(prm.is_ready_made for prm in prms) or (recipe.warm_start and any(prm.follows_warm_start for prm in prms)):
        return ""
    return json.dumps([_inputs(prm, recipe) for prm in prms], sort_keys=True, default=repr)


def _inputs(prm: PrmSpec, recipe: Recipe) -> list[object]:
    """What its weights depend on, of the settings in which arms may differ."""
    labelling = labelling_inputs(recipe, recipe.model, prm.labels, ()) if isinstance(prm.labels, LabelSettings) else []
    return [prm.model_dump(exclude={"placement", "upkeep", "shuffled"}), *labelling]
