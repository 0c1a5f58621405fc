"""Scoring a growing trace, and the agent."""

from dataclasses import replace
from math import isnan, nan

import pytest
from tiny import END, byte_tokenizer, causal_model, problem

import rlprm
from rlprm.rollout.backend import Sampling, frozen_backend
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.scorers.agent import Agent
from rlprm.scorers.base import last_step_scorer
from rlprm.search.base import SearchSettings
from rlprm.search.engine import Engine
from rlprm.trainers.supervised import prm as training
from rlprm.trainers.supervised.examples import TraceTargets
from rlprm.trainers.supervised.prm import ClassifierTraining, untrained_prm
from rlprm.types import LabelledTrace, Passage, Query, Trace, Verdict

KNOWLEDGE = [Passage("debt", "Net debt = debt - cash."), Passage("profit", "Profit = sales - costs.")]
STEPS = ("Net debt = 5 - 2 = 3", "Profit = 9 - 4 = 5", "So 3 + 5 = 8", "Answer: 8")
TRACES = [Trace(Query(question), steps) for question in ("Debt?", "Profit?") for steps in (STEPS, STEPS[::-1])]


@pytest.fixture(params=["encoder", "causal"])
def prm(request, encoder_folder, tmp_path_factory):
    for part in (causal_model(), byte_tokenizer()):
        part.save_pretrained(causal := tmp_path_factory.getbasetemp() / "plain")
    backbone = encoder_folder if request.param == "encoder" else str(causal)
    return untrained_prm(KNOWLEDGE, ClassifierTraining(backbone=backbone, bf16=False), heads=2)


def followed(scorer, traces):
    follower = last_step_scorer(scorer)
    levels = [follower([replace(t, steps=t.steps[:depth]) for t in traces]) for depth in range(1, len(STEPS) + 1)]
    return list(zip(*levels, strict=True))


def tokens_computed(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("max_tokens", [512, 100, 40])
def test_cached_scores_equal_uncached_ones(prm, max_tokens):
    prm.settings = prm.settings.model_copy(update={"max_tokens": max_tokens})
    for whole, parts in zip(prm.score(TRACES), followed(prm, TRACES), strict=True):
        read = whole.scores.index(None) + 1 if None in whole.scores else None
        assert [part.scores[0] for part in parts][:read] == pytest.approx(whole.scores[:read], abs=1e-5)
        assert tuple(part.evidence[0] for part in parts)[:read] == whole.evidence[:read]
    assert max_tokens < 512 or len({round(score, 4) for score in whole.scores}) == len(STEPS)


@pytest.mark.parametrize("prm", ["causal"], indirect=True)
def test_whole_traces_are_charged_once_for_what_they_share(prm):
    counts = tokens_computed(prm.model)
    assert sum(verdict.tokens for verdict in prm.score(TRACES)) == sum(counts)


@pytest.mark.parametrize("prm", ["causal"], indirect=True)
def test_a_causal_scorer_computes_each_token_once_and_says_so(prm):
    whole, computed = prm.score(TRACES[:1])[0].tokens, tokens_computed(prm.model)
    first, twin = followed(prm, TRACES[:1] * 2)
    assert sum(computed) == whole == sum(part.tokens for part in first) and not any(part.tokens for part in twin)


def test_a_judge_is_asked_only_about_the_new_step(policy_folder):
    judge = rlprm.load_scorer(
        {"judge": {"model": policy_folder, "max_tokens": 2}, "placement": {"precision": "float32"}}
    )
    (whole,), (parts,) = judge.score(TRACES[:1]), followed(judge, TRACES[:1])
    assert [part.scores[0] for part in parts] == pytest.approx(whole.scores, abs=1e-4)
    assert sum(part.tokens for part in parts) == whole.tokens


def test_the_policy_reads_its_prompt_once_along_a_beam_and_never_the_evidence(prm):
    model, tokenizer = causal_model(), byte_tokenizer()
    chains = Chains(Prompter(tokenizer), Sampling(40, (END,)), StepSettings(max_tokens=8), size=1)
    computed, asked = tokens_computed(model), problem("What is net debt?")
    engine = Engine(FrozenPolicy("tiny", frozen_backend(model), chains), prm)
    ((found,),) = engine.search([asked], ("beam",), SearchSettings(n=4, width=2, beam_total="sum"))
    assert max(len(branch.steps) for branch in found.pruned) >= 4 and KNOWLEDGE[0] in found.steps[0].evidence
    assert sum(computed) <= len(chains.empty_group(asked).prompt_ids) + found.cost.policy_tokens


def test_an_agent_searches_where_its_head_says_so(prm, tmp_path):
    closed = [[prm.retriever.closed_book().evidence(t.query, t.steps[0])] for t in TRACES]
    needs = [
        verdict.trajectory for verdict in prm.last_step_reader()([Trace(t.query, t.steps[:1]) for t in TRACES], closed)
    ]
    Agent(prm, threshold=sum(sorted(needs)[1:3]) / 2).save(tmp_path)
    agent = rlprm.load_scorer(tmp_path, placement={"precision": "float32"})
    verdicts = agent.score([*TRACES, Trace(Query("None?"), ())])
    assert [v.searched[0] for v in verdicts[:4]] == [need >= agent.threshold for need in needs]
    assert sum(v.searched[0] for v in verdicts[:4]) == 2 and verdicts[4].scores == ()

    for trace, verdict, parts in zip(TRACES, verdicts, followed(agent, TRACES), strict=False):
        assert [bool(found) for found in verdict.evidence] == list(verdict.searched)
        assert verdict.scores == pytest.approx(prm.score_with([trace], [list(verdict.evidence)])[0].scores, abs=1e-5)
        assert verdict.scores == pytest.approx([part.scores[0] for part in parts], abs=1e-5)


def test_at_threshold_zero_it_always_searches_in_one_pass(prm):
    (plain,), (parts,), (whole,) = prm.score(TRACES[:1]), followed(Agent(prm), TRACES[:1]), Agent(prm).score(TRACES[:1])
    assert all(whole.searched) and whole.scores == plain.scores and whole.trajectory is None
    assert sum(part.tokens for part in parts) == plain.tokens


def test_the_margins_shift_is_the_papers():
    assert training.margin_shift(0.6, 0.1) == pytest.approx(2.6027, abs=1e-4)


class Teacher:
    """Documents change its mind about profit, and about nothing else."""

    def __init__(self, retriever):
        self.retriever = retriever

    def score(self, traces):
        doubt = 0.1 if self.retriever.knowledge.passages else 0.6
        return [Verdict(tuple(doubt if "Profit" in step else 0.9 for step in trace.steps)) for trace in traces]


def test_a_teacher_labels_bare_steps_and_those_worth_a_search(prm):
    items = [TraceTargets(TRACES[0], steps, [nan] * 4, [True] * 4, [1] * 4) for steps in ([nan] * 4, [1, 1, 0, nan])]
    training._label_steps(Teacher(prm.retriever), items)
    bare, labelled = items
    training._label_searches(Teacher(prm.retriever), items)
    assert bare.steps == [1, 0, 1, 1] and bare.second_head == [0, 1, 0, 0]
    assert labelled.steps[:3] == [1, 1, 0] and isnan(labelled.second_head[3])


def test_training_teaches_both_heads(prm):
    settings = ClassifierTraining(
        backbone=prm.model.name_or_path, bf16=False, epochs=12, learning_rate=3e-3, batch_size=8
    )
    traces = [LabelledTrace(Trace(Query("Which?"), (step,)), (None,), (None,)) for step in STEPS * 12]
    agent = training.train_agent(
        traces, KNOWLEDGE, settings, training.AgentSettings(threshold=0.5), Teacher(prm.retriever)
    )
    verdicts = agent.score([item.trace for item in traces[:4]])
    assert [(v.searched[0], v.scores[0] > 0.5) for v in verdicts] == [
        (False, True),
        (True, False),
        *[(False, True)] * 2,
    ]
