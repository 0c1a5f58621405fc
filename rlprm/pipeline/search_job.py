"""A recipe's policy and scorer, made ready to search."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from rlprm.errors import UserError
from rlprm.pipeline.policies import endpoint_policy, frozen_policy
from rlprm.pipeline.prm_spec import PrmSpec, check_prm
from rlprm.pipeline.search_spec import SearchSpec
from rlprm.pipeline.stages import ready_prm, starting_policy
from rlprm.pipeline.subjects import Subject
from rlprm.runs.cache import fingerprint
from rlprm.search.engine import Engine, check_methods
from rlprm.search.settings import STEPWISE, UNSCORED, Method


@dataclass(frozen=True)
class SearchJob:
    """All of it is checked before any weights load."""

    subject: Subject
    spec: SearchSpec
    scorer: PrmSpec | None
    methods: Sequence[Method]

    @classmethod
    def of(cls, subject: Subject) -> "SearchJob":
        recipe, has_tools = subject.recipe, bool(subject.tools)
        spec = recipe.search or SearchSpec()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("A search runs in one process. For more GPUs, serve the policy and set search.endpoint.")
        if spec.endpoint:
            spec.endpoint.key()
            if recipe.warm_start:
                raise UserError("An endpoint's policy cannot be warm-started. Set `warm_start` to null.")
        scorer = spec.scorer or next((reward.prm for reward in recipe.rewards if reward.prm), None)
        if scorer := None if spec.methods and set(spec.methods) <= set(UNSCORED) else scorer:
            check_prm(scorer, scorer.problems_to_label(recipe.data, subject.data.train))
        is_agent = bool(scorer and scorer.is_agent)
        left_out = {"beam" if is_agent else "agent", *STEPWISE * has_tools}
        methods = spec.methods or [each for each in (get_args(Method) if scorer else UNSCORED) if each not in left_out]
        check_methods(methods, scorer is not None, is_agent, has_tools)
        return cls(subject, spec, scorer, list(dict.fromkeys(methods)))

    @cached_property
    def stages(self) -> tuple[str, PrmSpec | None]:
        """The policy's weights and the scorer, which are made first if the cache lacks them."""
        recipe, problems = self.subject.recipe, self.subject.data.train
        weights = starting_policy(recipe, problems, self.subject.tools)
        return weights, self.scorer and ready_prm(self.scorer, recipe, weights, problems)

    def fingerprints(self) -> list[Any]:
        """What may change behind a recipe that stays the same."""
        weights, scorer = self.stages
        return [fingerprint(weights), scorer and scorer.fingerprint()]

    def engine(self) -> Engine:
        recipe, tools, (weights, ready) = self.subject.recipe, self.subject.tools, self.stages
        scorer = ready.open() if ready else None
        endpoint, temperature = self.spec.endpoint, self.spec.temperature
        policy = endpoint_policy(recipe, endpoint, tools) if endpoint else frozen_policy(recipe, weights, tools)
        return Engine(policy.at(temperature) if temperature else policy, scorer, recipe.seed)
