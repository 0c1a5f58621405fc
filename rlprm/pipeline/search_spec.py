"""The `search` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from rlprm.client import EndpointSettings
from rlprm.pipeline.places import Places
from rlprm.pipeline.prm_spec import PrmSpec
from rlprm.search.settings import Method, SearchSettings

_AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple | None) else [value])


class SearchSpec(SearchSettings):
    methods: Annotated[Annotated[list[Method], Field(min_length=1)] | None, _AsList] = None
    """By default all that the scorer allows."""
    curve: Annotated[list[Annotated[int, Field(gt=0, le=1024)]], _AsList] = []
    """Further values of `n` at which the methods run, for the curve of accuracy against compute."""
    split: Literal["train", "validation", "eval"] = "eval"
    scorer: PrmSpec | None = None
    """By default the PRM among the recipe's rewards."""
    temperature: float | None = Field(default=None, gt=0)
    """By default the trainer's, as are the other settings for sampling."""
    endpoint: EndpointSettings | None = None
    """It serves `model`, of which only the tokenizer is then loaded here."""

    def located(self, places: Places) -> Self:
        return self.model_copy(update={"scorer": self.scorer and self.scorer.located(places)})
