"""Scorers that rlprm trains, in the toy world: the judge, the agent, Med-PRM's grounded PRM, and SPRM.

The first three learn from planted errors in other documents than the policy's, and are measured on its own samples.
"""

import tempfile
from pathlib import Path
from random import Random
from statistics import fmean

import methods_world as world
from methods_world import COMMON, HOME, LOCAL
from sklearn.metrics import roc_auc_score
from toys import SHAPE
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, set_seed

import rlprm
from rlprm.models.loading import Placement
from rlprm.runs.storage import cached
from rlprm.scorers.evidence import EvidenceSettings
from rlprm.scorers.judge import Judge, JudgeSettings
from rlprm.trainers.supervised.judge import JudgeTraining, train_judge
from rlprm.trainers.supervised.prm import AgentSettings, ClassifierTraining, train_agent, train_prm

SHORT, LONG = 4, 10
DOCUMENTS = [f"report {number}" for number in range(32)]
EVIDENCE = EvidenceSettings(knowledge_for_question=0, knowledge_for_step=1, report=0)
KNOWLEDGE = [
    rlprm.Passage(f"{document} {key}", world.statement(key, value), document)
    for document, relations in [("", COMMON), *((each, LOCAL) for each in [HOME, *DOCUMENTS])]
    for key, value in world.facts(document).items()
    if key[0] in relations
]
FLOAT32 = Placement(precision="float32")


def reader():
    """The judge's backbone. It marks a line that the evidence contradicts, and knows none of the facts."""

    def draw(rng):
        texts = [world.question(rng, length := rng.randint(1, LONG)), ""]
        for _ in range(length):
            key, value = (rng.choice(world.RELATIONS), rng.choice(world.VALUES)), rng.choice(world.VALUES)
            said = rng.choice([value, world.other_than(value, rng)])
            claim = f"{world.statement(key, said)}{'<pad>' * (said != value)}<end>"
            texts += [f"\nEvidence: {world.statement(key, value)}\nStep: ", claim]
        return texts

    return world.model("reader", draw, updates=900, batch=8)


def labelled(name, count, length):
    """Solutions in the other documents, with half of their local facts wrong."""
    rng, traces = Random(name), []
    for document in rng.choices(DOCUMENTS, k=count):
        steps = world.solve(asked := world.question(rng, length), world.with_slips(rng, 0.5, document, LOCAL))
        labels = (*(step in world.true_lines(document) for step in steps[:-1]), True)
        trace = rlprm.Trace(rlprm.Query(asked, document=document), tuple(steps))
        traces.append(rlprm.LabelledTrace(trace, labels, (None,) * len(steps)))
    return traces


def auroc(scorer, seed, split):
    """In percent, on the look-ups in the policy's samples. A step without a score gets a half."""
    held_out = world.problems(f"{split} {seed}", 100, SHORT)
    _, results = world.search(world.searcher(world.policy(SHORT), None, SHORT, seed), held_out, "majority", n=1)
    traces = [rlprm.Trace(p.query, result.chosen.texts[:-1]) for p, result in zip(held_out, results, strict=True)]
    scores = [0.5 if score is None else score for verdict in scorer.score(traces) for score in verdict.scores]
    return 100 * roc_auc_score([step in world.true_lines() for trace in traces for step in trace.steps], scores)


def judge(seed, split, examples=12000, rate=3e-3, updates=10):
    def measure(model):
        settings = JudgeSettings(model=model, evidence=EVIDENCE, max_tokens=12)
        return auroc(Judge(settings, KNOWLEDGE, FLOAT32), seed, split)

    sft, grpo = {"examples": examples, "batch_size": 16, "learning_rate": rate}, {"updates": updates}
    settings = JudgeTraining(
        backbone=reader(), lora=None, evidence=EVIDENCE, max_tokens=12, sft=sft, grpo=grpo, seed=seed
    )
    with tempfile.TemporaryDirectory() as folder:
        train_judge(labelled(f"labels {seed}", examples // 2, SHORT), KNOWLEDGE, settings, Path(folder))
        return {"judge": (measure(reader()), measure(folder))}


def encoder():
    """The backbone of the PRM and the agent: a BERT of one layer, with random weights."""
    words = world.tokenizer()
    shape = {"vocab_size": len(words), **SHAPE, "num_hidden_layers": 1}

    def save(folder):
        set_seed(0)
        BertModel(BertConfig(**shape)).save_pretrained(folder)
        marks = {"cls_token": "<end>", "sep_token": "<end>", "pad_token": "<pad>"}
        PreTrainedTokenizerFast(tokenizer_object=words.backend_tokenizer, **marks).save_pretrained(folder)

    return str(cached("toy-encoder", [shape, words.get_vocab()], save))


def training(seed, rate):
    return ClassifierTraining(backbone=encoder(), evidence=EVIDENCE, learning_rate=rate, bf16=False, seed=seed)


def agent(seed, split, traces=1500, rate=1e-3, threshold=0.5):
    trained = train_agent(labelled(f"labels {seed}", traces, LONG), KNOWLEDGE, training(seed, rate), AgentSettings())
    searching = world.searcher(world.policy(LONG), trained, LONG, seed)
    held_out = world.problems(f"{split} {seed}", 100, LONG)
    best_of_n, whole = world.search(searching, held_out, "best_of_n", n=8)
    always, stepwise = world.search(searching, held_out, "agent", n=8)
    choosing, sparing = world.search(searching, held_out, "agent", n=8, threshold=threshold)

    def mean(results, cost):
        return fmean(getattr(result.cost, cost) for result in results)

    return {
        "agent": (best_of_n, always),
        "agent_tokens": (mean(whole, "policy_tokens"), mean(stepwise, "policy_tokens")),
        "agent_retrievals": (mean(stepwise, "retrievals"), mean(sparing, "retrievals")),
        "agent_choosing": (always, choosing),
    }


def med_prm(seed, split, traces=600, rate=1e-3, policy_rate=1e-3):
    labels = labelled(f"labels {seed}", traces, SHORT)
    blind, grounded = (train_prm(labels, knowledge, training(seed, rate)) for knowledge in ((), KNOWLEDGE))
    found = {"med_prm": (auroc(blind, seed, split), auroc(grounded, seed, split))}

    rewards = [rlprm.OutcomeReward(), rlprm.ProcessReward(grounded, credit="survivor")]  # as in the recipe med_grpo
    arguments = {"reward_weights": [1, 3], "max_steps": 36, "learning_rate": policy_rate}
    arguments["max_completion_length"] = world.solution_tokens(SHORT) + 1
    train, held_out = world.problems(f"train {seed}", 256, SHORT), world.problems(f"{split} {seed}", 256, SHORT)
    with world.grpo(world.policy(SHORT), rewards, train, seed, arguments) as trainer:
        before = world.accuracy(trainer, held_out)
        trainer.train()
        return found | {"med_prm_rl": (before, world.accuracy(trainer, held_out))}


def sprm(seed, split, rate=3e-3, updates=60):
    """The policy learns slowly, or there would be no mistake left to choose among."""
    arguments = {"reward_weights": [1, 0], "max_steps": updates, "learning_rate": 2e-5}
    arguments["max_completion_length"] = world.solution_tokens(SHORT) + 1
    train, held_out = world.problems(f"train {seed}", 512, SHORT), world.problems(f"{split} {seed}", 200, SHORT)

    def voted_and_chosen(**options):
        rewards = [rlprm.OutcomeReward(), rlprm.SprmReward(learning_rate=rate, **options)]
        with world.grpo(world.policy(SHORT, doubts=True), rewards, train, seed, arguments) as trainer:
            trainer.train()
            trainer.save_model(folder := trainer.args.output_dir)
            searching = world.searcher(folder, folder, SHORT, seed)
            voted, _ = world.search(searching, held_out, "majority", n=8)
            return voted, world.search(searching, held_out, "best_of_n", n=8, total="geometric_mean")[0]

    return {"sprm": voted_and_chosen(), "sprm_published": voted_and_chosen(warmup=0)}
