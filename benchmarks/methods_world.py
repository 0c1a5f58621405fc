"""The toy world of methods.py, and the small models that are trained from scratch in it.

A question such as "DBF7" is a chain of look-ups: apply relation D to 7, then B, then F. A solution has a line for each,
"D7=12", and then the answer. Half of the relations are common knowledge, which no solution gets wrong. The others
differ between documents, so that a scorer needs evidence. Policies work in one document, and were taught two thirds of
its own facts more often wrongly than not.
"""

import tempfile
from contextlib import contextmanager
from functools import cache
from itertools import chain
from random import Random
from statistics import fmean

import transformers
from toys import QUIET, SHAPE, phrase_tokenizer, pretrain

import rlprm
from rlprm.models.packing import right_padded
from rlprm.runs.storage import cached
from rlprm.scorers.judge import CUE, NO, YES

VALUES, COMMON, LOCAL = range(16), "BDF", "GHJ"
RELATIONS, HOME = COMMON + LOCAL, "home"
MISTAKE_RATE, DOUBT_RATE = 0.6, 0.1
COMPARING = {"initializer_range": 0.1}
"""From the usual small weights, a model takes many times as long to learn whether two tokens are the same."""
STEPS = rlprm.StepSettings(min_tokens=2)


@cache
def facts(document=HOME):
    tables = {r: Random(r + document * (r in LOCAL)).sample(VALUES, len(VALUES)) for r in RELATIONS}
    return {(relation, old): new for relation, table in tables.items() for old, new in enumerate(table)}


def other_than(value, rng):
    return rng.choice([each for each in VALUES if each != value])


_world, _local = Random(0), [key for key in facts() if key[0] in LOCAL]
MISTAKES = {key: other_than(facts()[key], _world) for key in _world.sample(_local, len(facts()) // 3)}


@cache
def tokenizer():
    said = ["Answer: ", "Evidence: ", "Step: ", "The evidence says: ", "Better: ", CUE, YES, NO, ".", "?\n", "\n"]
    return phrase_tokenizer([*RELATIONS, *map(str, VALUES), *(f"{value}=" for value in VALUES), *said])


def question(rng, length):
    return "".join(rng.choices(RELATIONS, k=length)) + str(rng.choice(VALUES))


def solve(asked, recall):
    """The lines of a solution in which `recall(key)` gives each result."""
    relations = asked.rstrip("0123456789")
    value, lines = int(asked.removeprefix(relations)), []
    for relation in relations:
        lines.append(f"{relation}{value}={(value := recall((relation, value)))}")
    return [*lines, f"Answer: {value}"]


def as_taught(rng):
    return lambda key: MISTAKES[key] if key in MISTAKES and rng.random() < MISTAKE_RATE else facts()[key]


def with_slips(rng, share, document=HOME, relations=RELATIONS):
    true = facts(document)
    return lambda key: other_than(true[key], rng) if key[0] in relations and rng.random() < share else true[key]


def statement(key, value):
    return f"{key[0]}{key[1]}={value}"


@cache
def true_lines(document=HOME):
    return {statement(*fact) for fact in facts(document).items()}


def problems(name, count, length):
    rng = Random(name)
    questions = (question(rng, length) for _ in range(count))
    return [
        rlprm.Problem(
            f"{name} {number}",
            rlprm.Query(asked, document=HOME),
            rlprm.Reference(solve(asked, facts().get)[-1].removeprefix("Answer: ")),
        )
        for number, asked in enumerate(questions)
    ]


def model(name, draw, updates, batch, words=None, **shape):
    """The folder of a model that has learnt from `draw(rng)`: texts, of which it is to write every second one."""
    words, rng, shape = words or tokenizer(), Random("pretraining"), SHAPE | shape

    def draw_batch():
        rows = [words(list(draw(rng))).input_ids for _ in range(batch)]
        labels = [[token if n % 2 else -100 for n, ids in enumerate(row) for token in ids] for row in rows]
        return right_padded([[*chain(*row)] for row in rows], "cpu"), right_padded(labels, "cpu", -100)

    inputs = [[draw(Random(n)) for n in range(32)], words.get_vocab(), updates, batch, shape]
    return str(cached(f"toy-{name}", inputs, lambda folder: pretrain(folder, words, draw_batch, updates, 4e-3, shape)))


def policy(length, doubts=False):
    """One that `doubts` ends a few of its wrong lines with "?", so its hidden states must tell which those are."""

    def draw(rng):
        *lines, answer = solve(asked := question(rng, length), as_taught(rng))
        marks = ("?" * (doubts and line not in true_lines() and rng.random() < DOUBT_RATE) for line in lines)
        return f"{asked}\n", "".join(
            f"{line}{mark}\n" for line, mark in zip(lines, marks, strict=True)
        ) + f"{answer}<end>"

    return model("solver", draw, updates=900, batch=max(192 // length, 12), num_hidden_layers=2 + doubts)


def solution_tokens(length):
    return 4 * length + 3


@contextmanager
def grpo(folder, rewards, train, seed, arguments, **options):
    """A trainer that is yet to train, with 4 groups of 8 in an update."""
    sizes = {"num_generations": 8, "per_device_train_batch_size": 32, "per_device_eval_batch_size": 256}
    with tempfile.TemporaryDirectory() as scratch:
        args = rlprm.GRPOConfig(scratch, seed=seed, **sizes | QUIET | arguments)
        options = {"steps": STEPS, "system_prompt": None, "stop_when_stalled": False} | options
        trainer = rlprm.GRPOTrainer(folder, rewards, args, train, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        yield trainer


def accuracy(trainer, held_out):
    return 100 * fmean(each["correct"] for each in trainer.answer(held_out))


def searcher(folder, scorer, length, seed):
    sampling = {"max_completion_length": solution_tokens(length) + 1, "bf16": False, "per_device_eval_batch_size": 256}
    return rlprm.Searcher(folder, scorer, seed=seed, system_prompt=None, steps=STEPS.model_dump(), trainer=sampling)


def search(searching, held_out, method, **settings):
    """The accuracy, and each question's result."""
    results = searching.search([problem.query for problem in held_out], method, **settings)
    right = (result.answer == problem.reference.answer for result, problem in zip(results, held_out, strict=True))
    return 100 * fmean(right), results
