"""Methods that train a policy in the toy world: a ranker's rewards, credit for tool calls, and RLAG."""

from random import Random
from statistics import fmean

import methods_world as world
from methods_scorers import FLOAT32, SHORT
from toys import phrase_tokenizer

import rlprm
from rlprm.models.loading import load_policy
from rlprm.rewards.ranking import pair_prompt
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.tools.base import Tool
from rlprm.trainers.callbacks.stopping import Budget, SpendBudget
from rlprm.trainers.supervised.rlag import Rlag, RlagSettings

RANKERS_SLIPS = 0.05
HOPS, EPISODES = 10, 960
NAMES, KEYS = ([f"{kind}{number}." for number in range(48)] for kind in ("name", "key"))
KEY_OF = dict(zip(NAMES, KEYS, strict=True))
MISTAKEN_KEYS = {name: KEYS[(NAMES.index(name) + 7) % len(KEYS)] for name in NAMES[::3]}


def reasoning_ranker():
    """It solves the problem itself, with some slips, and marks each response's answer that differs from its own."""

    def draw(rng):
        asked = world.question(rng, SHORT)
        own, *shown = (world.solve(asked, world.with_slips(rng, share)) for share in (RANKERS_SLIPS, 0.1, 0.5))
        rng.shuffle(shown)
        checks = [lines[-1] + "?" * (lines[-1] != own[-1]) for lines in shown]
        agreeing = [n for n, lines in enumerate(shown, start=1) if lines[-1] == own[-1]]
        reply = "\n".join([*own, *checks, f"Better: {rng.choice(agreeing or [1, 2])}<end>"])
        return pair_prompt(rlprm.Query(asked), ["\n".join(lines) for lines in shown]) + "\n", reply

    return world.model("ranker", draw, updates=1500, batch=24, **world.COMPARING)


def ranker(seed, split, rate=3e-4):
    def reward(**options):
        limit = 2 * world.solution_tokens(SHORT)
        return rlprm.RankerReward(model=reasoning_ranker(), max_tokens=limit, placement=FLOAT32, **options)

    rng, held_out, pairs = Random(seed), world.problems(f"{split} {seed}", 256, SHORT), []
    for problem in held_out:
        right, other = (world.solve(problem.query.question, r) for r in (world.facts().get, world.as_taught(rng)))
        pairs += [(problem.query, ["\n".join(right), "\n".join(other)])] * (right[-1] != other[-1])

    def right_in_both_orders(**options):
        ranking = reward(form="all_pairs", **options)
        forwards, backwards = (ranking.rank([(query, both[::way]) for query, both in pairs]) for way in (1, -1))
        return 100 * fmean(one == [1, 0] and other == [0, 1] for one, other in zip(forwards, backwards, strict=True))

    found = {"ranker": (25.0, right_in_both_orders())}
    found["ranker_votes"] = tuple(right_in_both_orders(votes=votes, temperature=1) for votes in (1, 5))
    arguments = {"max_steps": 36, "learning_rate": rate, "max_completion_length": world.solution_tokens(SHORT) + 1}
    train = [rlprm.Problem.unanswered(each.query) for each in world.problems(f"train {seed}", 256, SHORT)]
    with world.grpo(world.policy(SHORT), [reward(form="knockout")], train, seed, arguments) as trainer:
        before = world.accuracy(trainer, held_out)
        trainer.train()
        return found | {"ranker_rl": (before, world.accuracy(trainer, held_out))}


def follow(key: str):
    """Gives the name that a key leads to.

    Args:
        key: The last name's key.
    """


def next_name(directory, key):
    """Each problem has a directory of its own, in which the names form one ring."""
    ring = Random(directory).sample(KEYS, len(KEYS))
    return NAMES[KEYS.index(ring[ring.index(key) - 1])]


class Follow(Tool):
    def call(self, query, arguments):
        return next_name(query.document, arguments["key"])


def caller():
    """It follows names from call to call. For a third of them, it more often gives a wrong key than the right one."""

    def draw(rng):
        texts, directory = [name := rng.choice(NAMES)], rng.random()
        for _ in range(HOPS):
            is_wrong = name in MISTAKEN_KEYS and rng.random() < world.MISTAKE_RATE
            key = (MISTAKEN_KEYS if is_wrong else KEY_OF)[name]
            texts += [f"<follow>{key}</follow>", f"<result>{(name := next_name(directory, key))}</result>"]
        return [*texts, f"Answer: {name}<end>"]

    words = phrase_tokenizer([*NAMES, *KEYS, "<follow>", "</follow>", "<result>", "</result>", "Answer: "])
    return world.model("caller", draw, updates=500, batch=12, words=words)


def hops(name, count):
    for directory in (f"{name} {number}" for number in range(count)):
        names = [Random(f"start {directory}").choice(NAMES)]
        while len(names) <= HOPS:
            names.append(next_name(directory, KEY_OF[names[-1]]))
        calls = tuple(rlprm.GoldCall("follow", KEY_OF[names[n]], names[n + 1], n) for n in range(HOPS))
        query, gold = rlprm.Query(names[0], document=directory), rlprm.Reference(names[-1], calls=calls)
        yield rlprm.Problem(directory, query, gold, {"prompt": names[0]})


def tool_credit(seed, split, outcome_rate=3e-4, toolpo_rate=3e-4):
    """At equal sampled tokens."""

    def trained(rewards, rate):
        tokens = 3 * HOPS + 3
        arguments = {"learning_rate": rate, "max_completion_length": tokens + 1}
        limits = rlprm.ToolSettings(format="inline", max_turns=HOPS, max_output_tokens=16)
        tools = {"tools": [Follow(follow)], "tool_settings": limits}
        with world.grpo(caller(), rewards, list(hops(f"train {seed}", 480)), seed, arguments, **tools) as trainer:
            trainer.add_callback(SpendBudget(Budget(tokens=EPISODES * tokens), trainer.rollout_log, validates=False))
            trainer.train()
            return world.accuracy(trainer, list(hops(f"{split} {seed}", 256)))

    outcome = [rlprm.OutcomeReward()]
    return {"toolpo": (trained(outcome, outcome_rate), trained([*outcome, rlprm.ReferenceCallReward()], toolpo_rate))}


def student():
    """It answers from a passage if it is shown one. Otherwise it answers as the passages that it has read have it."""

    def draw(rng):
        key = rng.choice(list(world.facts()))
        asked, believed, shown = f"{world.statement(key, '')}\n", world.as_taught(rng)(key), rng.choice(world.VALUES)
        passage, closed = ("<end>", world.statement(key, believed)), (asked, f"{believed}<end>")
        return rng.choice([passage, closed, (f"{world.statement(key, shown)}\n\n{asked}", f"{shown}<end>")])

    return world.model("student", draw, updates=600, batch=64)


def quiz(name):
    """Every fact, beside three wrong options that include any that the student was taught."""
    rng = Random(name)
    for key, value in world.facts().items():
        drawn = dict.fromkeys([value, world.MISTAKES.get(key, value), *rng.sample(world.VALUES, 4)])
        options = dict(zip("ABCD", map(str, rng.sample([*drawn][:4], 4)), strict=True))
        yield rlprm.Query(world.statement(key, ""), options=options), str(value)


def rlag(seed, split, rlag_rate=3e-4, passages_rate=3e-4):
    knowledge = [rlprm.Passage(line, line) for line in sorted(world.true_lines())]
    chains = Chains(Prompter(world.tokenizer(), None), Sampling(2, (1,)), world.STEPS, size=1)
    queries, golds = zip(*quiz(f"{split} {seed}"), strict=True)

    def closed_book(objective=None, rate=None):
        settings = RlagSettings(snippets=1, shards=2, passes=2, objective=objective or "rlag", learning_rate=rate or 1)
        learner = Rlag(load_policy(student(), None, {"dtype": "float32"}), chains, knowledge, settings, bf16=False)
        for shard in learner.rounds([query for query, _ in quiz(f"train {seed}")], seed) if objective else ():
            learner.learn(shard, seed)
        chosen = (world.tokenizer().decode(reply.ids) for reply in learner.answer(queries))
        return 100 * fmean(map(str.__eq__, chosen, golds))

    after = closed_book("rlag", rlag_rate)
    return {"rlag": (closed_book(), after), "rlag_against_sft": (closed_book("passages", passages_rate), after)}
