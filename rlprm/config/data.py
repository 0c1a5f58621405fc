"""The `data` section of a recipe, and loading what it names."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from rlprm.errors import UserError, naming, suggest
from rlprm.knowledge.base import load_knowledge
from rlprm.knowledge.contexts import EvidenceSettings, with_excerpts
from rlprm.settings import Settings, validate
from rlprm.tasks.generated import GENERATORS, GeneratorSections, quiz
from rlprm.tasks.readers import Reading, read_source
from rlprm.tasks.selection import Conditions, column_names, hold_out, mix, select, values_in
from rlprm.types import Problem, Query, Reference, Split

logger = logging.getLogger(__name__)

EPISODES = "episodes"
_FIRST_SEEDS = {"train": 0, "validation": 10**9, "eval": 2 * 10**9}
_GENERATED_SIZES = {"train": 4000, "validation": 96, "eval": 240}


class Source(Reading):
    source: str
    """A file, a Hugging Face dataset, or a domain of generated problems: finance, medicine or maths. For an
    environment that makes up its own tasks, `episodes` has rows that hold only a `seed`."""
    name: str | None = None
    """An evaluation set's name in the results; by default the file's."""
    where: Conditions | None = None
    """In place of data.where; {} keeps every row."""
    size: int | None = Field(default=None, gt=0)
    """Take only this many of the selected problems, from the start."""
    weight: float | None = Field(default=None, gt=0)
    """Its share of a training mixture. Without weights, every problem counts the same."""
    quiz: bool = False
    """The source is a knowledge base, and the problems are multiple-choice questions on its definitions."""
    generator: dict[str, Any] = {}
    """For generated problems, the settings in which this source differs from its domain's."""

    @property
    def is_generated(self) -> bool:
        return self.source in (*GENERATORS, EPISODES)

    @property
    def is_dataset(self) -> bool:
        return not self.quiz and not self.is_generated


def _as_sources(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    return [{"source": item} if isinstance(item, str) else item for item in items]


Sources = Annotated[list[Source], BeforeValidator(_as_sources), Field(min_length=1)]
SourcesOrShare = Annotated[
    Annotated[Sources, Tag("sources")] | Annotated[float, Field(gt=0, lt=1), Tag("share")],
    Discriminator(lambda value: "share" if isinstance(value, int | float) else "sources"),
]


class _SourceSettings(Settings):
    train: Sources
    """One source or several; a name alone is short for `source`. With weights, smaller ones repeat."""
    validation: SourcesOrShare | None = None
    """For every choice, such as best/ and early stopping. A number holds out that share, by document."""
    eval: Sources | None = None
    """Only for reporting. The first set gives the headline accuracy."""
    eval_before: bool = True
    """Whether `eval` is answered before RL too."""
    where: Conditions | None = None
    """Keep only the rows of each dataset that have this value, or one of these, in each column named."""
    split_by: str | None = Field(default=None, min_length=1)
    """A column, such as `filing`, none of whose values may be in two of training, validation and evaluation."""
    documents: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The folder of the files that rows name, where they are not near their dataset."""
    max_context_chars: int | None = Field(default=None, gt=0)
    """Cut longer contexts to the passages that their questions need. Without this or `evidence`, files get 1,500."""
    evidence: EvidenceSettings | None = None
    """Show only a context's most relevant rows and sentences, one a line, with plain figures beside their headers."""

    @model_validator(mode="after")
    def _weights_make_sense(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give a weight to every training source, or to none")
        others = [*(self.validation if isinstance(self.validation, list) else ()), *(self.eval or ())]
        if any(source.weight for source in others):
            raise ValueError("only training sources take a weight")
        return self


class DataSettings(GeneratorSections, _SourceSettings):
    """The sources, and after them a section for each generator."""


@dataclass(frozen=True)
class Datasets:
    train: list[Problem]
    validation: list[Problem]
    eval: dict[str, list[Problem]]
    notes: tuple[str, ...] = ()
    """What was left out of each source, and why."""

    @property
    def all(self) -> list[Problem]:
        return [*self.train, *self.validation, *chain(*self.eval.values())]

    def mapped(self, change: Callable[[list[Problem]], list[Problem]]) -> "Datasets":
        evaluation = {name: change(problems) for name, problems in self.eval.items()}
        return Datasets(change(self.train), change(self.validation), evaluation, self.notes)


def load_datasets(settings: DataSettings, with_training: bool = True) -> Datasets:
    loader = _Loader(settings)
    evaluation = loader.evaluation()
    train, validation = loader.train_and_validation(settings.train if with_training else [])
    seen = {(problem.query.question, problem.query.context) for problem in (*train, *validation)} - {("", "")}
    for name, problems in evaluation.items():
        if leaked := sum((problem.query.question, problem.query.context) in seen for problem in problems):
            logger.warning("%d problems of the evaluation set '%s' are also trained or validated on.", leaked, name)
    return Datasets(train, validation, evaluation, tuple(loader.notes))


def load_source(source: Source, split: Split, settings: DataSettings) -> list[Problem]:
    """One source alone, apart from the evaluation sets as the training data is."""
    loader = _Loader(settings)
    if settings.split_by:
        loader.evaluation()
    return loader.load(source, split)


class _Loader:
    """Loads evaluation, validation and training in that order, so that each keeps clear of those before it."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._reserved: dict[Split, set[str]] = {"eval": set(), "validation": set()}
        self.notes: list[str] = []

    def evaluation(self) -> dict[str, list[Problem]]:
        sets = {}
        for source in self._settings.eval or ():
            name = source.name or Path(source.source).stem
            if name in sets:
                raise UserError(f"data.eval: two sets are called '{name}'. Give each its own `name`.")
            sets[name] = self.load(source, "eval")
        return sets

    def train_and_validation(self, sources: list[Source]) -> tuple[list[Problem], list[Problem]]:
        wanted = self._settings.validation
        listed = wanted if isinstance(wanted, list) else []
        validation = [problem for source in listed for problem in self.load(source, "validation")]
        parts = [self.load(source, "train") for source in sources]
        if isinstance(wanted, float):
            divided = [hold_out(part, wanted, self._settings.split_by) for part in parts]
            validation = [problem for _, held in divided for problem in held]
            self._reserved["validation"] = self._groups(validation)
            parts = [self._apart(kept, each, "validation") for each, (kept, _) in zip(sources, divided, strict=True)]
        weights = [source.weight or len(part) for source, part in zip(sources, parts, strict=True)]
        return mix(parts, weights) if parts else [], validation

    def load(self, source: Source, split: Split) -> list[Problem]:
        problems = self._selected(_read(source, split, self._settings), source)
        if (column := self._settings.split_by) and source.is_dataset and not self._groups(problems):
            advice = suggest(column, column_names(problems))
            logger.warning("data.split_by: %s has no '%s', so it is not kept apart. %s", source.source, column, advice)
        for other in self._reserved:
            if other == split:
                self._reserved[split] |= self._groups(problems)
                break
            problems = self._apart(problems, source, other)
        evidence, max_chars = self._settings.evidence, self._settings.max_context_chars
        return with_excerpts(problems[: source.size], evidence, max_chars)

    def _selected(self, problems: list[Problem], source: Source) -> list[Problem]:
        is_shared = source.where is None and source.is_dataset
        if not (conditions := self._settings.where if is_shared else source.where):
            return problems
        remedy = "data.where, or clear it with `--data.where null`" if is_shared else "its `where`, or remove that"
        with naming(source.source, f"Correct {remedy}."):
            kept = select(problems, conditions)
        asked = " and ".join(f"{column} is {value}" for column, value in conditions.items() if value is not None)
        self._note(source, problems, kept, f"keeping the {len(kept):,} where {asked or 'anything holds'}")
        return kept

    def _apart(self, problems: list[Problem], source: Source, other: Split) -> list[Problem]:
        column, reserved = self._settings.split_by, self._reserved[other]
        if not column or not reserved:
            return problems
        kept = [problem for problem in problems if reserved.isdisjoint(values_in(problem, column))]
        if not kept:
            raise UserError(
                f"{source.source}: every row shares its '{column}' with data.{other}, so none is left. "
                "Give separate data, or allow it with `--data.split_by null`."
            )
        if len(kept) < len(problems) or other == "eval":
            self._note(source, problems, kept, f"for sharing their {column} with data.{other}")
        return kept

    def _groups(self, problems: Iterable[Problem]) -> set[str]:
        column = self._settings.split_by
        return {value for problem in problems for value in values_in(problem, column)} if column else set()

    def _note(self, source: Source, before: list[Problem], kept: list[Problem], why: str) -> None:
        note = f"{Path(source.source).name}: left out {len(before) - len(kept):,} of {len(before):,} rows, {why}."
        logger.info("%s", note)
        self.notes.append(note)


def _read(source: Source, split: Split, settings: DataSettings) -> list[Problem]:
    if source.generator and not source.is_generated:
        raise UserError(f"data.{split}: `generator` is for generated problems, and {source.source} is a dataset.")
    if source.is_dataset:
        reading = source.model_copy(update={"documents": source.documents or settings.documents})
        return read_source(source.source, reading)
    for_datasets = {"columns", "sheet", "decimal", "encoding", "documents"}
    if given := source.model_dump(include=for_datasets, exclude_defaults=True):
        raise UserError(f"data.{split}: `{next(iter(given))}` and the like are for datasets. Remove them.")
    if source.quiz:
        return quiz(load_knowledge(source.source), split)
    if source.source == EPISODES:
        seeds = range(_FIRST_SEEDS[split], _FIRST_SEEDS[split] + (source.size or _GENERATED_SIZES[split]))
        return [Problem(f"episode-{seed}", Query(""), Reference(""), {"seed": seed}) for seed in seeds]
    if source.split or source.subset:
        raise UserError(
            f"data.{split}: generated problems take no `split` or `subset`. Use data.{source.source}.hold_out."
        )
    shared = getattr(settings, source.source)
    own = validate(type(shared), shared.model_dump() | source.generator, f"data.{split}.generator")
    return GENERATORS[source.source].generate(own, split, source.size or _GENERATED_SIZES[split])
