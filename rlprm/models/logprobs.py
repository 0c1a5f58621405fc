"""Log-probabilities of completions from one packed forward pass."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from rlprm.models.attention import logit_scaling, shares_prefixes, without_logit_scaling
from rlprm.models.linears import replacing_forward
from rlprm.models.packing import Pack, right_padded

KEPT_LOGITS = 2**27
"""More logits than this are computed again in the backward pass, and not kept for it."""
CPU_CHUNK_LOGITS = 2**23 - 1
"""Under 32 MiB, above which each tensor is fresh memory from the kernel and faults on every page."""


class PackedRows:
    """Prompts and their completions as one row, and the way back from it to a grid of (rows, width)."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Sequence[int]],
        width: int,
        device: torch.device,
    ) -> None:
        rows = [row for row, completion in enumerate(completions) if completion]
        # With nothing to score, one token still goes through, because every rank must run forward and backward.
        self.pack = pack = Pack([[*prompts[row], *completions[row]] for row in rows] or [[0, 0]], device)
        starts = [len(prompts[row]) for row in rows] or [1]

        # A token that several rows share is predicted once.
        parents = torch.zeros_like(pack.tokens)
        for path in pack.paths:
            parents[path[1:]] = path[:-1]
        places = [path[start:] for path, start in zip(pack.paths, starts, strict=True)]
        scored, lookup = torch.cat(places).unique(return_inverse=True)
        self.targets = pack.tokens[scored]
        self.sources = parents[scored]
        """For each target, where in the row the token before it stands."""

        self._grid = torch.full((len(completions), width), len(scored), device=device)  # padding finds an appended zero
        if rows:
            found = pad_sequence(lookup.split([len(p) for p in places]), batch_first=True, padding_value=len(scored))
            self._grid[rows, : found.size(1)] = found

    def unpack(self, values: Tensor) -> Tensor:
        """From (targets,) to (rows, width), with zeros past a row's end."""
        return nn.functional.pad(values, (0, 1))[self._grid]


def packed_logprobs(
    model: nn.Module, rows: PackedRows, *, temperature: float = 1.0, entropy: bool = False, autocast_head: bool = True
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability and entropy, both (rows, width).

    Entropies are zero unless asked for. `model` may be wrapped for distributed training, and is called exactly once.
    """
    policy = extract_model_from_parallel(model)
    # The head itself returns the scores, so that ZeRO-3 gathers its weights as usual and all logits never coexist.
    head = policy.get_output_embeddings()
    project = head.forward if autocast_head else torch.autocast(policy.device.type, enabled=False)(head.forward)
    scale, vocabulary = logit_scaling(policy.config), policy.config.get_text_config().vocab_size
    score = partial(_score_chunk, lambda hidden: scale(project(hidden)), temperature=temperature, entropy=entropy)
    scoring_head = partial(_in_chunks, score, rows.targets, vocabulary)
    with replacing_forward(head, scoring_head), without_logit_scaling(policy.config):
        values = model(**rows.pack.model_inputs(), logits_to_keep=rows.sources).logits[0]  # (targets, 2)
    return rows.unpack(values[:, 0]), rows.unpack(values[:, 1])


def token_logprobs(model: nn.Module, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[Tensor]:
    """For each prompt and completion, the log-probability of each of the completion's tokens. Any model will do."""
    policy, (prompts, completions) = extract_model_from_parallel(model), zip(*rows, strict=True)
    if shares_prefixes(policy):
        found, _ = packed_logprobs(model, PackedRows(prompts, completions, max(map(len, completions)), policy.device))
        return [own[: len(completion)] for own, completion in zip(found, completions, strict=True)]
    ids = right_padded([[*prompt, *completion] for prompt, completion in rows], policy.device)
    logits = model(input_ids=ids, use_cache=False).logits
    spans = [(len(prompt), len(prompt) + len(completion)) for prompt, completion in rows]
    loss = partial(nn.functional.cross_entropy, reduction="none")
    return [-loss(logits[row, a - 1 : b - 1].float(), ids[row, a:b]) for row, (a, b) in enumerate(spans)]


def mean_logprobs(model: nn.Module, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
    return torch.stack([own.mean() for own in token_logprobs(model, rows)])


def _in_chunks(score: Callable[[Tensor, Tensor], Tensor], targets: Tensor, vocabulary: int, hidden: Tensor) -> Tensor:
    size = max((CPU_CHUNK_LOGITS if hidden.is_cpu else KEPT_LOGITS) // vocabulary, 1)
    if torch.is_grad_enabled() and len(targets) * vocabulary > KEPT_LOGITS:
        score = partial(checkpoint, score, use_reentrant=False)
    return torch.cat([score(*chunk) for chunk in zip(hidden[0].split(size), targets.split(size), strict=True)])[None]


def _score_chunk(
    project: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
) -> Tensor:
    logits = project(hidden).float()
    distributions = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    logprobs = distributions.gather(1, targets[:, None]).squeeze(1)
    entropies = -(distributions.exp() * distributions).sum(-1) if entropy else torch.zeros_like(logprobs)
    return torch.stack([logprobs, entropies], dim=-1)
