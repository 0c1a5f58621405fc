"""Training a classifier PRM on labelled steps."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import ceil, isnan, nan
from random import Random
from statistics import median
from typing import Any, Literal

import torch
from more_itertools import sliced
from peft import LoraConfig, get_peft_model
from pydantic import Field
from scipy.special import logit
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedModel, set_seed

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import term_of, tokenize
from rlprm.metrics.steps import BinaryScores, counted_steps
from rlprm.models.loading import LoraSettings, bf16_is_fast, explaining_load_errors, load_tokenizer, unsharded
from rlprm.scorers.agent import SEARCH, Agent
from rlprm.scorers.base import last_step_scorer
from rlprm.scorers.classifier import STEP, TRAJECTORY, CausalPRM, Classifier, Evidence, ReadingSettings
from rlprm.scorers.encoder import TOKEN_TYPES, GroundedPRM
from rlprm.scorers.evidence import MADE_FOR_THE_STEP
from rlprm.scorers.judge import Judge
from rlprm.settings import Settings
from rlprm.trainers.supervised.fit import fit
from rlprm.types import LabelledTrace, Passage, Trace

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 200
_USABLE_AUROC = 0.65
_FEWEST_OF_A_CLASS = 8
_SMALLEST_SHARE, _ENOUGH_OF_A_CLASS = 0.02, 200


class ClassifierTraining(ReadingSettings):
    backbone: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """An encoder of the BERT family, or a causal language model."""
    lora: LoraSettings | None = None
    """null trains all weights. An adapter is merged before the PRM is saved."""
    supervision: Literal["steps", "outcome"] = "steps"
    """`outcome` labels every step with the trace's final result, which makes an outcome reward model."""
    trajectory_weight: float = Field(default=0.0, ge=0)
    """Above 0, a second head learns to score whole traces, and its loss has this weight."""
    rename: float = Field(default=0.0, ge=0, le=1)
    """The share of traces whose terms get other names. It teaches a PRM to judge terms that it has never seen."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=16, gt=0)
    """On each rank: steps for an encoder, and traces for a causal model."""
    learning_rate: float = Field(default=2e-4, gt=0)
    bf16: bool | None = None
    """By default where the device has it natively."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Apart from the run's seed, so that runs can share a PRM."""


@dataclass(frozen=True)
class PrmExample:
    input: Any
    targets: tuple[float, ...]
    """For each of its steps; NaN where there is no label."""
    trajectory: float = nan


def train_prm(
    traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], settings: ClassifierTraining
) -> Classifier:
    check_labels(traces, settings)
    prm = untrained_prm(knowledge, settings)
    fit_prm(prm, traces, settings)
    return prm


def check_labels(traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    if settings.supervision == "outcome":
        traces = _labelled_by_outcome(traces)
        check_classes((item.outcome for item in traces), "answers")
    check_classes(target for item in traces for target in step_targets(item))
    if settings.trajectory_weight:
        wholes = (item.outcome if item.trajectory is None else item.trajectory for item in traces)
        check_classes(wholes, "whole traces", "Give them `trajectory` or `outcome`, or set trajectory_weight to 0.")


def check_classes(targets: Iterable[float | None], of: str = "steps", remedy: str = "") -> None:
    """With too few of either class, a PRM learns one score for everything. A soft label counts in part for each."""
    known = [target for target in targets if target is not None and not isnan(target)]
    right, wrong = round(sum(known)), len(known) - round(sum(known))
    needed = max(_FEWEST_OF_A_CLASS, min(ceil(_SMALLEST_SHARE * len(known)), _ENOUGH_OF_A_CLASS))
    if min(right, wrong) >= needed:
        return
    if max(right, wrong) < needed:
        remedy = remedy or "Label more traces: in a recipe, raise `prm.labels.problems` or `prm.training.traces`."
    elif wrong < right:
        remedy = remedy or "Label more or harder problems, sample at a higher temperature, or plant more errors."
    else:
        remedy = remedy or "Label more or easier problems, or warm-start the policy so that it sometimes succeeds."
    raise UserError(
        f"These labels cannot teach a PRM: of the {of}, {right} are right and {wrong} wrong, and it needs at least "
        f"{needed} of each. {remedy}"
    )


def untrained_prm(knowledge: Sequence[Passage], settings: ClassifierTraining, heads: int = 1) -> Classifier:
    set_seed(settings.seed)
    heads += bool(settings.trajectory_weight)
    dtype = torch.bfloat16 if settings.lora and _in_bf16(settings) else torch.float32
    kind, model = load_backbone(settings.backbone, heads, settings.max_tokens, dtype)
    reading = ReadingSettings(**settings.model_dump(include=set(ReadingSettings.model_fields)))
    return kind(model, load_tokenizer(settings.backbone), knowledge, reading)


def fit_prm(prm: Classifier, traces: Sequence[LabelledTrace], settings: ClassifierTraining) -> None:
    trained, held_out = split_off_test(traces)
    if settings.supervision == "outcome":
        trained = _labelled_by_outcome(trained)
    examples, dropped = step_examples(prm, trained, settings.rename, settings.seed)
    warn_of_dropped(dropped)
    if not examples:
        raise UserError(
            f"No labelled step fits the PRM's {settings.max_tokens} tokens. Raise `prm.training.max_tokens`."
            if dropped
            else "No step has a label. Label more traces, or filter them less."
        )
    if dropped:
        targets = (target for example in examples for target in example.targets)
        check_classes(targets, "steps that it can read", "Raise `prm.training.max_tokens`.")
    if settings.trajectory_weight and all(isnan(example.trajectory) for example in examples):
        raise UserError("A trajectory head needs labels with `trajectory` or `outcome`. Set trajectory_weight to 0.")
    fit_classifier(prm, examples, partial(classifier_loss, prm, settings.trajectory_weight), settings)
    report_quality(prm, held_out)


def warn_of_dropped(steps: int) -> None:
    if steps:
        logger.warning(
            "%d labelled steps are dropped: they, or a step before them, exceed `prm.training.max_tokens`.", steps
        )


def fit_classifier(
    prm: Classifier, examples: Sequence[Any], loss: Callable[[Any, list[Any]], Tensor], settings: ClassifierTraining
) -> None:
    with _adapted(prm.model, settings.lora):
        fit(
            "PRM",
            prm.model,
            examples,
            loss,
            num_train_epochs=settings.epochs,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            warmup_steps=0.1,
            seed=settings.seed,
            bf16=_in_bf16(settings),
        )


def step_examples(
    prm: Classifier, traces: Sequence[LabelledTrace], rename: float = 0.0, seed: int = 0
) -> tuple[list[PrmExample], int]:
    """An example for each input that holds a label, and the number of labelled steps that the PRM cannot read."""
    examples: list[PrmExample] = []
    dropped = 0
    evidence = [prm.evidence(labelled.trace) for labelled in traces]
    renamer = Renamer((passage for own in evidence for passages in own for passage in passages), rename, seed)
    for labelled, found in zip(traces, evidence, strict=True):
        targets = iter(step_targets(labelled))
        inputs = prm.inputs(*renamer(labelled.trace, found))
        own = [PrmExample(each, tuple(islice(targets, each.steps))) for each in inputs]
        unread = list(targets)
        whole = labelled.outcome if labelled.trajectory is None else labelled.trajectory
        if own and not unread and whole is not None and prm.model.config.num_labels > TRAJECTORY:
            own[-1] = replace(own[-1], trajectory=float(whole))
        examples += [each for each in own if not all(map(isnan, (*each.targets, each.trajectory)))]
        dropped += sum(not isnan(target) for target in unread)
    return examples, dropped


def classifier_loss(prm: Classifier, trajectory_weight: float, model: nn.Module, batch: list[PrmExample]) -> Tensor:
    """A mean over examples of each one's own mean, so that ranks with equal batches have equal weights."""
    logits = prm.logits(model, [example.input for example in batch]).split([len(each.targets) for each in batch])
    losses = []
    for own, example in zip(logits, batch, strict=True):
        losses.append(known_cross_entropy(own[:, STEP], example.targets))
        if trajectory_weight:
            losses.append(trajectory_weight * known_cross_entropy(own[-1:, TRAJECTORY], [example.trajectory]))
    return torch.stack(losses).sum() / len(batch)


def known_cross_entropy(logits: Tensor, targets: Sequence[float]) -> Tensor:
    """The mean over the targets that are not NaN."""
    wanted = logits.new_tensor(targets)
    known = ~wanted.isnan()
    total = nn.functional.binary_cross_entropy_with_logits(logits[known], wanted[known], reduction="sum")
    return total / known.sum().clamp(min=1)


def step_targets(labelled: LabelledTrace) -> list[float]:
    return [nan if target is None else float(target) for target in labelled.soft or labelled.labels]


def _labelled_by_outcome(traces: Sequence[LabelledTrace]) -> list[LabelledTrace]:
    if all(item.outcome is None for item in traces):
        raise UserError("supervision: outcome needs labels that say whether each final answer is right, as `outcome`.")
    return [replace(item, labels=(item.outcome,) * len(item.labels), soft=(), trajectory=None) for item in traces]


def split_off_test(traces: Sequence[LabelledTrace]) -> tuple[Sequence[LabelledTrace], Sequence[LabelledTrace]]:
    """A twentieth of each part of the data, at most, since a file may be sorted."""
    count = min(len(traces) // 20, _MOST_HELD_OUT)
    held = set(range(0, len(traces), len(traces) // count)[:count]) if count else set()
    return [item for place, item in enumerate(traces) if place not in held], [traces[place] for place in sorted(held)]


def _in_bf16(settings: ClassifierTraining) -> bool:
    return bf16_is_fast() if settings.bf16 is None else settings.bf16


@contextmanager
def _adapted(model: PreTrainedModel, lora: LoraSettings | None) -> Iterator[None]:
    """LoRA on the backbone for the length of the block. The head and the token types are trained whole."""
    if lora is None:
        yield
        return
    try:
        adapter = get_peft_model(model.base_model, LoraConfig(**lora.model_dump()))
    except ValueError as error:
        raise UserError(f"lora: {error}") from None
    for name, weight in model.named_parameters():
        weight.requires_grad |= "token_type_embeddings" in name
    dtype = model.dtype
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    yield
    adapter.merge_and_unload()
    model.to(dtype)


def report_quality(prm: Classifier, held_out: Sequence[LabelledTrace]) -> None:
    """Training can settle on one score for every step, and RL would then go on as if it had no PRM."""
    if prm.model.device.type == "cpu" and torch.cuda.is_available():  # after DeepSpeed, it is in the host's memory
        return
    verdicts = prm.score([labelled.trace for labelled in held_out])
    counted = counted_steps([(labelled, verdict.scores) for labelled, verdict in zip(held_out, verdicts, strict=True)])
    steps = [(step.score, step.label) for step in counted if step.score is not None]
    if (auroc := BinaryScores(steps).auroc()) is None:
        return
    logger.info("The PRM's AUROC is %.2f on %d steps of traces that it was not trained on.", auroc, len(steps))
    if auroc < _USABLE_AUROC:
        logger.warning("It has learnt little. Label more traces, or lower its learning rate.")


_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")


def load_backbone(
    name: str, heads: int, max_tokens: int, dtype: torch.dtype
) -> tuple[type[Classifier], PreTrainedModel]:
    with explaining_load_errors(name):
        config = AutoConfig.from_pretrained(name, num_labels=heads)
    kind = _kind(name, config)
    limit = getattr(config, "max_position_embeddings", max_tokens) - (2 if "roberta" in config.model_type else 0)
    if max_tokens > limit:
        raise UserError(f"prm.training.max_tokens: {name} reads at most {limit} tokens. Lower it.")
    # Each example is seen about once, and on a CPU drawing dropout masks takes a large share of a step.
    config.update(dict.fromkeys(_DROPOUTS, 0.0))
    with explaining_load_errors(name), unsharded():
        model = kind.loader.from_pretrained(name, config=config, dtype=dtype, ignore_mismatched_sizes=True)
    if kind is GroundedPRM:
        _add_match_types(model)
    return kind, model


def _kind(name: str, config: Any) -> type[Classifier]:
    if getattr(config, "type_vocab_size", 0):
        return GroundedPRM
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        return CausalPRM
    raise UserError(
        f"prm.training.backbone: {name} has no token types. Use a BERT, RoBERTa or ELECTRA encoder, or a causal model."
    )


def _add_match_types(model: PreTrainedModel) -> None:
    """Each new token type starts near the segment embedding that it refines."""
    embeddings = model.base_model.embeddings
    embeddings.word_embeddings.requires_grad_(False)  # words that training never shows must stay comparable
    segments = embeddings.token_type_embeddings.weight.detach()
    types = segments[torch.arange(TOKEN_TYPES) % 2 % len(segments)]
    types[2:] += 0.02 * torch.randn(TOKEN_TYPES // 2 - 1, types.size(1)).repeat_interleave(2, dim=0)
    embeddings.token_type_embeddings = nn.Embedding.from_pretrained(types, freeze=False)
    model.config.type_vocab_size = TOKEN_TYPES


_WORD = re.compile(r"[^\W\d_]+")


class Renamer:
    """Permutes the words that stand in the passages' headings, in the same way in a trace and in its evidence."""

    def __init__(self, passages: Iterable[Passage], share: float, seed: int) -> None:
        headings = {term_of(passage.text).lower() for passage in passages if passage.id not in MADE_FOR_THE_STEP}
        self._words = sorted({word for heading in headings for word in _WORD.findall(heading) if tokenize(word)})
        self._share, self._rng = share, Random(seed)

    def __call__(self, trace: Trace, evidence: Evidence) -> tuple[Trace, Evidence]:
        if self._rng.random() >= self._share:
            return trace, evidence
        names = dict(zip(self._words, self._rng.sample(self._words, len(self._words)), strict=True))

        def new_word(match: re.Match[str]) -> str:
            word = names.get(match[0].lower(), match[0])
            return word[0].upper() + word[1:] if match[0][0].isupper() else word

        def renamed(text: str) -> str:
            return _WORD.sub(new_word, text)

        options = {letter: renamed(text) for letter, text in trace.query.options.items()}
        query = replace(trace.query, question=renamed(trace.query.question), options=options)
        found = [tuple(Passage(each.id, renamed(each.text)) for each in passages) for passages in evidence]
        return Trace(query, tuple(map(renamed, trace.steps))), found


_SCORED_TOGETHER = 64
_EDGE = 1e-4

Teacher = Classifier | Judge


class AgentSettings(Settings):
    threshold: float = Field(default=0.0, ge=0, le=1)
    """It searches where its search head says at least this. 0 always searches."""
    closed_book: float = Field(default=0.3, gt=0, lt=1)
    """The share of training steps that are shown without the knowledge base. The search head learns on those."""


@dataclass(frozen=True)
class _Lesson:
    trace: Trace
    rewards: list[float]
    """For each step; NaN where there is no label."""
    closed: list[bool]
    searches: list[float]


@dataclass(frozen=True)
class _Example:
    input: Any
    rewards: tuple[float, ...]
    searches: tuple[float, ...]


def train_agent(
    traces: Sequence[LabelledTrace],
    knowledge: Sequence[Passage],
    training: ClassifierTraining,
    settings: AgentSettings,
    teacher: Teacher | None = None,
) -> Agent:
    """Without a teacher, it learns to score on half of the traces, and is then its own teacher on the other half."""
    check_agent_training(training, bool(knowledge))
    if teacher is None:
        check_labels(traces, training)
    prm, rng = untrained_prm(knowledge, training, heads=2), Random(training.seed)
    traces, held_out = split_off_test(traces)
    lessons = [
        _Lesson(item.trace, targets, [rng.random() < settings.closed_book for _ in targets], [nan] * len(targets))
        for item in rng.sample(traces, len(traces))
        if (targets := step_targets(item))
    ]
    if teacher is None:
        half = len(lessons) // 2
        _teach(prm, lessons[:half], training)
        prm.model.to(prm.placement.own_device())  # after DeepSpeed, it is in the host's memory
        lessons = lessons[half:]
    else:
        lessons = list(_labelled_by(teacher, lessons))
        check_classes(reward for lesson in lessons for reward in lesson.rewards)
    _label_searches(teacher or prm, lessons)
    _teach(prm, lessons, training)
    report_quality(prm, held_out)
    return Agent(prm, settings.threshold)


def check_agent_training(training: ClassifierTraining, has_knowledge: bool) -> None:
    if not has_knowledge:
        raise UserError("An agent searches a knowledge base. Give it one, as `knowledge`.")
    if training.trajectory_weight or training.supervision != "steps":
        raise UserError("An agent learns from step labels alone. Leave out `trajectory_weight` and `supervision`.")


def margin_shift(without: float, with_documents: float) -> float:
    """How far the documents move the log-odds that a step is right."""
    first, second = (logit(min(max(each, _EDGE), 1 - _EDGE)) for each in (without, with_documents))
    return float(abs(first - second))


def _labelled_by(teacher: Teacher, lessons: Sequence[_Lesson]) -> Iterator[_Lesson]:
    """A trace that has no labels takes the teacher's verdicts with documents."""
    for batch in sliced(lessons, _SCORED_TOGETHER):
        bare = [lesson.trace for lesson in batch if all(map(isnan, lesson.rewards))]
        verdicts = dict(zip(bare, teacher.score(bare), strict=True))
        for lesson in batch:
            if lesson.trace in verdicts and all(map(isnan, lesson.rewards)):
                scores = verdicts[lesson.trace].scores
                lesson = replace(lesson, rewards=[nan if score is None else float(score >= 0.5) for score in scores])
            yield lesson


def _label_searches(teacher: Teacher, lessons: Sequence[_Lesson]) -> None:
    """A step is worth a search if the documents shift the teacher's margin by more than the median."""
    places = [
        (lesson, index)
        for lesson in lessons
        for index, closed in enumerate(lesson.closed)
        if closed and not isnan(lesson.rewards[index])
    ]
    prefixes = [Trace(lesson.trace.query, lesson.trace.steps[: index + 1]) for lesson, index in places]
    blind = copy(teacher)
    blind.retriever = teacher.retriever.closed_book()
    shifts = [
        nan if without is None or informed is None else margin_shift(without, informed)
        for without, informed in zip(_last_scores(blind, prefixes), _last_scores(teacher, prefixes), strict=True)
    ]
    if not (known := [shift for shift in shifts if not isnan(shift)]):
        raise UserError("The teacher scored no step, so the agent cannot learn when to search. Give more traces.")
    middle = median(known)
    logger.info("Documents shift the teacher's margin by a median of %.2f, over %d steps.", middle, len(known))
    for (lesson, index), shift in zip(places, shifts, strict=True):
        lesson.searches[index] = shift if isnan(shift) else float(shift > middle)


def _last_scores(teacher: Teacher, traces: Sequence[Trace]) -> Iterator[float | None]:
    for batch in sliced(traces, _SCORED_TOGETHER):
        yield from (v.scores[0] if v else None for v in last_step_scorer(teacher)(batch))


def _teach(prm: Classifier, lessons: Sequence[_Lesson], training: ClassifierTraining) -> None:
    closed_book = prm.retriever.closed_book()
    evidence: list[Evidence] = [
        [
            (closed_book if closed else prm.retriever).evidence(lesson.trace.query, step)
            for step, closed in zip(lesson.trace.steps, lesson.closed, strict=True)
        ]
        for lesson in lessons
    ]
    renamer = Renamer((each for own in evidence for found in own for each in found), training.rename, training.seed)
    examples, dropped = [], 0
    for lesson, found in zip(lessons, evidence, strict=True):
        rewards, searches = iter(lesson.rewards), iter(lesson.searches)
        for each in prm.inputs(*renamer(lesson.trace, found)):
            examples.append(_Example(each, tuple(islice(rewards, each.steps)), tuple(islice(searches, each.steps))))
        dropped += sum(not isnan(reward) for reward in rewards)
    warn_of_dropped(dropped)
    if not (examples := [example for example in examples if not all(map(isnan, example.rewards))]):
        raise UserError("Too few steps have a label and fit `max_tokens`. Label more traces, or name a teacher.")
    fit_classifier(prm, examples, partial(_loss, prm), training)


def _loss(prm: Classifier, model: nn.Module, batch: list[_Example]) -> Tensor:
    logits = prm.logits(model, [each.input for each in batch]).split([len(each.rewards) for each in batch])
    losses = [
        known_cross_entropy(own[:, STEP], each.rewards) + known_cross_entropy(own[:, SEARCH], each.searches)
        for own, each in zip(logits, batch, strict=True)
    ]
    return torch.stack(losses).mean()
