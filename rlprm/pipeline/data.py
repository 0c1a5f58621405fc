"""The `data` section of a recipe, and loading what it names."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.knowledge.reports import cut_report
from rlprm.pipeline.places import Places
from rlprm.settings import Settings
from rlprm.tasks.generated import FinanceSettings, MathsSettings, MedicineSettings, Split, generate_problems
from rlprm.tasks.generated.catalogue import DOMAINS
from rlprm.tasks.quiz import quiz
from rlprm.tasks.readers import Reading, read_source
from rlprm.tasks.splits import hold_out, mix
from rlprm.types import Problem
from rlprm.validation import validate

logger = logging.getLogger(__name__)

_GENERATED_SIZES = {"train": 4000, "validation": 96, "eval": 240}


class Source(Reading):
    source: str
    """A file, a Hugging Face dataset, or a domain of generated problems: finance, medicine or maths."""
    name: str | None = None
    """An evaluation set's name in the results; by default the file's."""
    size: int | None = Field(default=None, gt=0)
    """Take only this many problems, from the start."""
    weight: float | None = Field(default=None, gt=0)
    """Its share of a training mixture. Without weights, every problem counts the same."""
    quiz: bool = False
    """The source is a knowledge base, and the problems are multiple-choice questions on its definitions."""
    generator: dict[str, Any] = {}
    """For generated problems, the settings in which this source differs from its domain's."""

    def located(self, places: Places) -> Self:
        return self if _is_generated(self.source) else self.model_copy(update={"source": places.data(self.source)})


def _as_sources(value: Any) -> Any:
    return [
        {"source": item} if isinstance(item, str) else item for item in (value if isinstance(value, list) else [value])
    ]


Sources = Annotated[list[Source], BeforeValidator(_as_sources), Field(min_length=1)]
SourcesOrShare = Annotated[
    Annotated[Sources, Tag("sources")] | Annotated[float, Field(gt=0, lt=1), Tag("share")],
    Discriminator(lambda value: "share" if isinstance(value, int | float) else "sources"),
]


class DataSettings(Settings):
    train: Sources
    """One source or several; a name alone is short for `source`. With weights, smaller ones repeat."""
    validation: SourcesOrShare | None = None
    """For every choice, such as best/ and early stopping. A number holds out that share, by document."""
    eval: Sources | None = None
    """Only for reporting. The first set gives the headline figures."""
    eval_before: bool = True
    """Whether `eval` is answered before RL too."""
    max_context_chars: int | None = Field(default=None, gt=0)
    """Cut longer reports to the passages that their questions need."""
    finance: FinanceSettings = FinanceSettings()
    """This and the next two set the generator. Its problems do not depend on `seed`."""
    medicine: MedicineSettings = MedicineSettings()
    maths: MathsSettings = MathsSettings()

    @model_validator(mode="after")
    def _weights_make_sense(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give a weight to every training source, or to none")
        others = [*(self.validation if isinstance(self.validation, list) else ()), *(self.eval or ())]
        if any(source.weight for source in others):
            raise ValueError("only training sources take a weight")
        return self

    def located(self, places: Places) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        lists = {split: value for split in _GENERATED_SIZES if isinstance(value := getattr(self, split), list)}
        return self.model_copy(update={split: [each.located(places) for each in own] for split, own in lists.items()})


@dataclass(frozen=True)
class Datasets:
    train: list[Problem]
    validation: list[Problem]
    eval: dict[str, list[Problem]]

    @property
    def all(self) -> list[Problem]:
        return [*self.train, *self.validation, *chain(*self.eval.values())]


def load_datasets(settings: DataSettings, with_training: bool = True) -> Datasets:
    train, validation = _train_and_validation(settings, settings.train if with_training else [])
    evaluation = {}
    seen = {(problem.query.question, problem.query.context) for problem in (*train, *validation)}
    for source in settings.eval or ():
        name = source.name or Path(source.source).stem
        if name in evaluation:
            raise UserError(f"data.eval: two sets are called '{name}'. Give each its own `name`.")
        evaluation[name] = load_source(source, "eval", settings)
        if leaked := sum((p.query.question, p.query.context) in seen for p in evaluation[name]):
            logger.warning("%d problems of the evaluation set '%s' are also trained or validated on.", leaked, name)
    return Datasets(train, validation, evaluation)


def _train_and_validation(settings: DataSettings, sources: list[Source]) -> tuple[list[Problem], list[Problem]]:
    parts = [load_source(source, "train", settings) for source in sources]
    validation: list[Problem] = []
    if isinstance(settings.validation, float):
        for index, part in enumerate(parts):
            parts[index], held = hold_out(part, settings.validation)
            validation += held
    else:
        validation = [p for source in settings.validation or () for p in load_source(source, "validation", settings)]
    weights = [source.weight or len(part) for source, part in zip(sources, parts, strict=True)]
    return mix(parts, weights) if parts else [], validation


def _is_generated(name: str) -> bool:
    """A dataset in the working folder keeps its name, unless that is `finance`."""
    return name == "finance" or (name in DOMAINS and not Path(name).exists())


def load_source(source: Source, split: Split, settings: DataSettings) -> list[Problem]:
    if source.generator and not _is_generated(source.source):
        raise UserError(f"data.{split}: `generator` is for generated problems, and {source.source} is a dataset.")
    if (source.quiz or _is_generated(source.source)) and (source.columns or source.sheet or source.decimal):
        raise UserError(f"data.{split}: `columns`, `sheet` and `decimal` are for files of questions. Remove them.")
    if source.quiz:
        problems = quiz(load_knowledge(source.source), split)[: source.size]
    elif _is_generated(source.source):
        if source.split or source.subset:
            raise UserError(
                f"data.{split}: generated problems take no `split` or `subset`. Use data.{source.source}.hold_out."
            )
        shared = getattr(settings, source.source)
        own = validate(type(shared), shared.model_dump() | source.generator, f"data.{split}.generator")
        problems = generate_problems(own, split, source.size or _GENERATED_SIZES[split])
    else:
        problems = read_source(source.source, source)[: source.size]
    if limit := settings.max_context_chars:
        queries = [replace(p.query, context=cut_report(p.query.question, p.query.context, limit)) for p in problems]
        problems = [replace(problem, query=query) for problem, query in zip(problems, queries, strict=True)]
    return problems
