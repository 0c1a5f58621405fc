from dataclasses import replace
from math import prod

import pytest
import torch
from tiny import END, byte_tokenizer, problem, scripted_backend
from transformers import AutoModelForCausalLM

import rlprm
from rlprm.credit.tree import Forest
from rlprm.models.attention import enable_sharing
from rlprm.models.logprobs import PackedRows
from rlprm.rollout.backend import Detour, Sampling, local_backend
from rlprm.rollout.chains import Chains, Start
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.trees import Trees, _likeliest_untried
from rlprm.types import Fork

CHAINS = Chains(Prompter(byte_tokenizer(), None), Sampling(30, (END,)), rlprm.StepSettings(), size=9)
PROBLEMS = [problem("One?"), problem("And another?"), problem("Three?")]


def grow(model, problems=PROBLEMS, **settings):
    with local_backend(model) as backend:
        return Trees(CHAINS, rlprm.TreeSettings(**settings)).sample(backend, problems, [(len(p.id),) for p in problems])


@pytest.fixture
def model(policy_folder):
    return AutoModelForCausalLM.from_pretrained(policy_folder)


@pytest.mark.parametrize("choose", ["random", "entropy"])
def test_no_trunk_token_is_sampled_or_computed_twice(model, choose):
    expected = grow(model, choose=choose)
    enable_sharing(model)
    computed, drawn = [], []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    with local_backend(model) as backend:
        extend = backend.extend
        backend.extend = lambda *args: drawn.extend(found := extend(*args)) or found
        trees = Trees(CHAINS, rlprm.TreeSettings(choose=choose))
        groups = trees.sample(backend, PROBLEMS, [(len(p.id),) for p in PROBLEMS])

    leaves = [(group, rollout) for group in groups for rollout in group.rollouts]
    assert [rollout.ids for _, rollout in leaves] == [rollout.ids for group in expected for rollout in group.rollouts]
    assert len(leaves) == 27 and max(len(rollout.ids) for _, rollout in leaves) <= 30
    forks = [(group, rollout) for group, rollout in leaves if rollout.fork and rollout.fork.steps]
    assert len(forks) > 3
    for group, rollout in forks:
        assert rollout.steps[: rollout.fork.steps] == group.rollouts[rollout.fork.trunk].steps[: rollout.fork.steps]
    assert sum(len(found.ids) for found in drawn) == sum(rollout.sampled_tokens for _, rollout in leaves)

    def distinct(paths):
        return len({path[:end] for path in paths for end in range(1, len(path) + 1)})

    assert sum(computed) == distinct([(*group.prompt_ids, *rollout.ids[:-1]) for group, rollout in leaves])
    packed = PackedRows([group.prompt_ids for group, _ in leaves], [rollout.ids for _, rollout in leaves], 30, "cpu")
    assert len(packed.pack.tokens) == distinct([(*group.prompt_ids, *rollout.ids) for group, rollout in leaves])


def test_a_tree_does_not_depend_on_what_it_is_batched_with(model):
    enable_sharing(model)
    (alone,), together = grow(model, PROBLEMS[1:2]), grow(model)[1]
    assert [(r.ids, r.fork) for r in alone.rollouts] == [(r.ids, r.fork) for r in together.rollouts]


def test_entropy_forks_before_the_least_certain_step(model):
    for group in grow(model, chains=1, forks=1, choose="entropy"):
        entropies = [step.entropy for step in group.rollouts[0].steps]
        assert group.rollouts[1].fork == Fork(0, entropies.index(max(entropies)))


@pytest.mark.parametrize(("budget", "leaves"), [(1, 2), (40, 4), (10_000, 9)])
def test_forks_stop_when_the_budget_is_spent(budget, leaves):
    backend = scripted_backend(byte_tokenizer(), *[["Answer: 3<|end|>"]] * 9)
    (group,) = Trees(CHAINS, rlprm.TreeSettings(budget=budget)).sample(backend, [problem()], [(0,)])
    assert [rollout.sampled_tokens for rollout in group.rollouts] == [10] * leaves
    assert Forest.of(group.rollouts).trees == [0, 1, 0, 1, 0, 1, 0, 1, 0][:leaves]


def test_a_branch_keeps_its_trunks_calls_and_their_turns():
    tokenizer, calls = byte_tokenizer(), ["So <calculator>1+1</calculator>", "\nSo <calculator>2+2</calculator>"]
    prompter = Prompter(tokenizer, None, None, [rlprm.calculator], rlprm.ToolSettings(max_turns=2))
    chains = replace(CHAINS, prompter=prompter, sampling=Sampling(200, (END,)))
    backend = scripted_backend(tokenizer, [*calls, "\nAnswer: 4<|end|>"], calls)
    (group,) = replace(chains, size=1).sample(backend, [problem()], [(0,)])
    (branch,) = chains.complete(backend, [Start(group, (0, 1), Fork(0, 1))])
    assert [(call.output, call.failure) for call in branch.calls] == [
        ("2", None),
        ("2", None),
        ("error: no turns are left", "limit"),
    ]
    assert branch.calls[0] == group.rollouts[0].calls[0] and branch.sampled_tokens == len("".join(calls))
    assert (
        tokenizer.decode([t for t, own in zip(branch.ids, branch.policy_mask, strict=True) if not own])
        == "<result>2</result>" * 2
    )


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}])
@pytest.mark.parametrize("shares", [False, True])
def test_untried_branches_never_repeat_a_rollout_and_know_their_own_probability(model, shares, filters):
    chains = replace(CHAINS, sampling=Sampling(4, (END,), **filters))
    if shares:
        enable_sharing(model)
    with local_backend(model) as backend:
        (group,) = Trees(chains, rlprm.TreeSettings(chains=1, choose="untried")).sample(backend, PROBLEMS[:1], [(0,)])
    assert len({tuple(each.ids) for each in group.rollouts}) == len(group.rollouts)
    chances = [prod(p for step in each.steps for p in step.probabilities) for each in group.rollouts]
    assert sum(chances) == pytest.approx(1) if filters else len(chances) == 9  # a filter leaves only five paths
    for rollout in group.rollouts:
        logits = model(torch.tensor([[*group.prompt_ids, *rollout.ids]])).logits[0, len(group.prompt_ids) - 1 : -1]
        least = logits.topk(filters.get("top_k", logits.size(1))).values[:, -1:]
        expected = logits.masked_fill(logits < least, -torch.inf).softmax(-1)[range(len(logits)), rollout.ids]
        assert [p for step in rollout.steps for p in step.probabilities] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_likeliest_untried_choice_comes_first():
    def path(*steps, fork=None):
        return rlprm.Rollout(
            tuple(rlprm.Step(tuple(s), "", probabilities=tuple(s.values())) for s in steps), "", fork=fork
        )

    first = path({1: 1.0, 2: 0.7}, {3: 1.0, 4: 0.5})
    second = path({1: 1.0, 5: 0.2}, {6: 0.4}, fork=Fork(0, 0))
    assert _likeliest_untried(rlprm.Group(problem(), "", (), (first, second))) == [
        (Fork(0, 1), Detour((3,), (4,))),  # 0.7 * 0.5
        (Fork(1, 1), Detour((), (6,))),  # 0.2 * 0.6
        (Fork(0, 0), Detour((1,), (2, 5))),  # 0.1
    ]


def test_a_group_stops_growing_once_it_is_solved():
    scripts = [[f"Answer: {answer}<|end|>"] for answer in (1, 2, 3, 3, 3)]
    trees = Trees(replace(CHAINS, size=5), rlprm.TreeSettings(chains=1, forks=1, until_solved=True))
    problems = [problem(answer=answer) for answer in "139"]
    groups = trees.sample(scripted_backend(byte_tokenizer(), *scripts), problems, [(0,)] * 3)
    assert [len(group.rollouts) for group in groups] == [1, 3, 5]
