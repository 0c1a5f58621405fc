from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from tiny import byte_tokenizer, causal_model, problem

from rlprm.models.attention import ARCHITECTURES, enable_sharing
from rlprm.rollout.backend import GenerateBackend, Request, Sampling, SharedBackend, frozen_backend, local_backend
from rlprm.rollout.chains import Chains, FrozenPolicy, Start
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings

PROMPTS = [(1, 2, 3, 4, 5, 6, 7), (1, 2, 9), (8,), (1, 2, 3, 4, 5, 6, 7), (1, 2)]


def extend(model, requests, sampling, shared=True):
    if shared:
        enable_sharing(model)
    with local_backend(model) as backend:
        assert isinstance(backend, SharedBackend if shared else GenerateBackend)
        return backend.extend(requests, sampling)


@pytest.mark.parametrize(("architecture", "shared"), [*((name, True) for name in ARCHITECTURES), ("mistral", False)])
def test_greedy_sampling_matches_generate_token_for_token(architecture, shared):
    model, ends = causal_model(architecture, vocab_size=24), (11, 17)
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=20, eos_token_id=list(ends))[0, len(p) :].tolist()
        for p in PROMPTS
    ]
    found = extend(model, list(map(Request, PROMPTS)), Sampling(20, ends, temperature=0), shared)
    assert [continuation.ids for continuation in found] == expected
    assert [continuation.finish == "end" for continuation in found] == [ids[-1] in ends for ids in expected]


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.6}, {"top_k": 3}, {"top_p": 0.7, "temperature": 1.5}, {"min_p": 0.3}], ids=str
)
def test_samples_are_distributed_as_generates_are(settings):
    model, prompt, ends, draws = causal_model(vocab_size=6), (1, 2, 3), (4, 5), 6000

    def next_tokens(prefix):
        options = {"top_k": 0, **settings, "output_scores": True, "return_dict_in_generate": True}
        output = model.generate(torch.tensor([prefix]), do_sample=True, max_new_tokens=1, **options)
        return enumerate(output.scores[0][0].double().softmax(-1).tolist())

    exact = {}
    for first, chance in next_tokens(prompt):
        exact |= (
            {(first,): chance} if first in ends else {(first, t): chance * p for t, p in next_tokens((*prompt, first))}
        )
    exact = {ids: chance for ids, chance in exact.items() if chance}
    found = extend(model, [Request(prompt, (seed,)) for seed in range(draws)], Sampling(2, ends, **settings))
    counts = Counter(tuple(continuation.ids) for continuation in found)
    assert counts.keys() <= exact.keys()
    assert chisquare([counts[ids] for ids in exact], [draws * chance for chance in exact.values()]).pvalue > 0.001


def test_a_vocabulary_of_several_blocks_is_sampled_in_proportion():
    model, draws = causal_model(vocab_size=700, initializer_range=0.1), 20000
    chances = model(torch.tensor([[1, 2]])).logits[0, -1].double().softmax(-1).detach()
    found = extend(model, [Request((1, 2), (seed,)) for seed in range(draws)], Sampling(1, ()))
    counts = torch.tensor([continuation.ids[0] for continuation in found]).bincount(minlength=700)
    assert chisquare(counts, draws * chances).pvalue > 0.001
    assert found[0].entropies[0] == pytest.approx(torch.special.entr(chances).sum().item(), rel=1e-4)


@pytest.fixture(params=[False, True], ids=["eager", "fixed shapes"])
def recording(request, monkeypatch):
    """Decodes as a GPU does, but runs each pass anew. A graph needs its shapes to stay the same."""

    def replay(function):
        shapes = set()

        def run(*inputs):
            shapes.add(tuple(each.shape for each in inputs))
            assert len(shapes) == 1
            return function(*inputs)

        return run

    monkeypatch.setattr("rlprm.models.cache.can_record", lambda _: request.param)
    monkeypatch.setattr("rlprm.models.cache.Replay", replay)
    monkeypatch.setattr("rlprm.rollout.backend.GRAPH_STEPS", 5)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite"])
def test_forks_merges_and_dropped_rows_change_no_rollout(recording, architecture):
    model, sampling = causal_model(architecture, vocab_size=12), Sampling(24, (10, 11), temperature=0.6)
    requests = [Request(prompt, (row, seed)) for row, prompt in enumerate(PROMPTS) for seed in range(6)]
    plain = [continuation.ids for continuation in extend(model, requests, sampling, shared=False)]
    assert len(set(map(len, plain))) > 3
    assert [continuation.ids for continuation in extend(model, requests, sampling)] == plain
    assert extend(model, requests[7:8], sampling)[0].ids == plain[7]


def test_no_prefix_is_computed_twice():
    model, computed = causal_model(vocab_size=12), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    requests = [Request(prompt, (seed,)) for prompt in PROMPTS[:2] for seed in range(8)]
    found = extend(model, requests, Sampling(10, (11,), temperature=0.5))
    paths = [(*request.prefix, *own.ids[:-1]) for request, own in zip(requests, found, strict=True)]
    assert sum(computed) == len({path[:end] for path in paths for end in range(1, len(path) + 1)})


@pytest.mark.parametrize("pass_tokens", [3, 1024])
def test_later_rounds_continue_from_the_cache_and_sample_what_a_fresh_model_would(monkeypatch, pass_tokens):
    monkeypatch.setattr("rlprm.models.cache.PASS_TOKENS", pass_tokens)
    model, sampling = causal_model(vocab_size=12), Sampling(12, (), stop=lambda ids: ids[-1] % 4 == 0)
    first = [Request(prompt, (row,)) for row, prompt in enumerate([(1, 2, 3, 4), (1, 2, 3, 4), (5, 6), (7,)])]
    trunks = [(*r.prefix, *found.ids) for r, found in zip(first, extend(model, first, sampling, False), strict=True)]
    forks = [Request(trunk[: len(r.prefix) + 1], (9,), spent=1) for r, trunk in zip(first, trunks, strict=True)]
    later = [*forks, *(Request((*trunk, 8, 9, 8, 9, 8), (7,), spent=5) for trunk in trunks[1:])]
    expected = extend(model, later, sampling, shared=False)
    assert {found.finish for found in expected} == {"stop", "length"} and max(len(c.ids) for c in expected[4:]) <= 7

    computed = []
    enable_sharing(model)
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    with local_backend(model) as backend:
        backend.extend(first, sampling)
        assert [found.ids for found in backend.extend(later, sampling)] == [found.ids for found in expected]
    paths = [trunk[:-1] for trunk in trunks] + [(*r.prefix, *c.ids[:-1]) for r, c in zip(later, expected, strict=True)]
    assert sum(computed) == len({path[:end] for path in paths for end in range(1, len(path) + 1)})


def test_many_completions_of_one_problem_do_not_grow_every_problems_cache():
    chains = Chains(Prompter(byte_tokenizer()), Sampling(6, ()), StepSettings(), 1)
    policy = FrozenPolicy("policy", frozen_backend(causal_model()), chains)
    first, *_ = policy.sample([problem(f"Question {n}") for n in range(12)], 1, [(n,) for n in range(12)])
    policy.complete([Start(first, (0,))], 48)
    assert {len(keys) for keys, _ in policy.backend._decoder._cache.values()} == {1}


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_trees_that_end_give_up_their_place_and_can_still_be_continued(architecture):
    model, sampling = causal_model(architecture), Sampling(12, ())
    first = [Request((n, 2, 3), (n,), spent=0 if n in (1, 4) else 10) for n in range(6)]
    enable_sharing(model)
    with local_backend(model) as backend:
        found = backend.extend(first, sampling)
        assert sorted(backend._decoder._row_of[tree] for tree in (1, 4)) == [0, 1]
        second = [Request((*request.prefix, *own.ids), (9,)) for request, own in zip(first, found, strict=True)]
        found += backend.extend(second, sampling)
    alone = [extend(model, [request], sampling)[0] for request in first + second]
    assert [each.ids for each in found] == [each.ids for each in alone]
