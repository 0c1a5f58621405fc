"""Naming a step scorer in a recipe or on the command line, and opening it."""

import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from rlprm.config.resolve import RecipePaths, spelt_out
from rlprm.errors import UserError
from rlprm.files.yaml import read_yaml
from rlprm.knowledge.base import load_knowledge
from rlprm.models.loading import Placement
from rlprm.runs.folder import RunFolder
from rlprm.runs.storage import fingerprint
from rlprm.scorers import sprm
from rlprm.scorers.agent import Agent
from rlprm.scorers.base import StepScorer
from rlprm.scorers.classifier import CausalPRM, GroundedPRM
from rlprm.scorers.forest import ForestPRM
from rlprm.scorers.judge import Judge, JudgeSettings
from rlprm.scorers.public import PublicPRM, PublicSettings
from rlprm.scorers.remote import RemoteScorer, RemoteSettings
from rlprm.scorers.saved import SavedPrm
from rlprm.settings import Settings, validate
from rlprm.types import Passage

TOKEN_VARIABLE = "RLPRM_TOKEN"
_SOURCES = ("path", "server", "judge", "public")


class ScorerSpec(Settings):
    path: str | None = None
    """A saved PRM or judge, or a policy that was trained with SPRM."""
    server: Annotated[RemoteSettings | None, BeforeValidator(lambda value: spelt_out("server", value))] = None
    """One that `rlprm prm serve` runs."""
    judge: JudgeSettings | None = None
    public: PublicSettings | None = None
    knowledge: str | None = None
    """A knowledge base. A saved PRM has its own, which this replaces."""
    placement: Placement = Placement()

    @model_validator(mode="after")
    def _names_one_scorer(self) -> Self:
        if len(named := [key for key in _SOURCES if getattr(self, key)]) > 1:
            raise ValueError(f"`{named[0]}` and `{named[1]}` each name a scorer; keep one")
        if self.server and (self.knowledge or self.placement != Placement()):
            raise ValueError("a server has its own `knowledge` and `placement`; set these to null")
        return self

    @property
    def is_ready_made(self) -> bool:
        return any(getattr(self, key) for key in _SOURCES)

    @property
    def kind(self) -> str | None:
        """A judge's, or that of a folder from `prm train`."""
        is_saved = self.path and not Path(self.path, sprm.FILE).is_file()
        return Judge.kind if self.judge else SavedPrm.read(str(self.path)).kind if is_saved else None

    def passages(self) -> list[Passage]:
        return load_knowledge(self.knowledge) if self.knowledge else []

    def check(self) -> None:
        """What can be checked without loading weights."""
        self.passages()
        _ = self.kind  # which reads a saved PRM's settings
        if service := self.server or (self.judge and self.judge.endpoint):
            service.key()

    def fingerprint(self) -> list[Any]:
        """Changes with the weights and documents that this names."""
        models = [self.path, *(section.model for section in (self.judge, self.public) if section)]
        return [*map(fingerprint, filter(None, models)), sha256(ascii(self.passages()).encode()).hexdigest()]

    def open(self) -> StepScorer:
        if self.server:
            return RemoteScorer(self.server)
        if self.path:
            return _open_folder(Path(self.path), self.knowledge, self.placement)
        if self.judge:
            return Judge(self.judge, self.passages(), self.placement)
        if self.public:
            return PublicPRM(self.public, self.passages(), self.placement)
        raise UserError(f"No scorer is named. Give one of: {', '.join(_SOURCES)}.")


def load_scorer(source: str | Path | Mapping[str, Any], **settings: Any) -> StepScorer:
    """A step scorer from its folder, a run's, a server's URL, or the keys of a recipe's `prm` (a mapping or YAML).

    Keywords are further such keys, like `knowledge`. A URL is sent the token in RLPRM_TOKEN, if that is set.
    """
    return scorer_spec(source, **settings).open()


def scorer_spec(source: str | Path | Mapping[str, Any], **settings: Any) -> ScorerSpec:
    paths, where = RecipePaths(), "The scorer"
    if isinstance(source, Mapping):
        fields = dict(source)
    elif str(source).startswith(("http://", "https://")):
        fields = {"server": {"url": source, "key_env": TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE) else None}}
    elif str(source).endswith((".yaml", ".yml")):
        fields, paths, where = read_yaml(source), RecipePaths((Path(source).resolve(),)), str(source)
    else:
        run = RunFolder(Path(source).expanduser())
        fields = {"path": run.only_prm() if run.is_run else str(source)}
    given = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items() if value}
    return paths.locate(validate(ScorerSpec, fields | given, where))


def _open_folder(folder: Path, knowledge: str | None, placement: Placement) -> StepScorer:
    if (folder / sprm.FILE).is_file():
        if knowledge:
            raise UserError(f"{folder} holds an SPRM head, which reads no knowledge base. Leave `knowledge` out.")
        return sprm.SelfPRM.load(folder, placement)
    saved = SavedPrm.read(folder)
    if saved.kind == ForestPRM.kind:
        return ForestPRM.from_saved(saved, knowledge)
    if saved.kind == Agent.kind:
        return Agent.from_saved(saved, knowledge, placement)
    if saved.kind != Judge.kind:
        return (CausalPRM if saved.kind == CausalPRM.kind else GroundedPRM).load(folder, knowledge, placement)
    saved.settings["model"] = str(folder)
    judge = Judge(saved.settings_as(JudgeSettings), saved.knowledge(knowledge), placement)
    judge.calibration = saved.calibration
    return judge
