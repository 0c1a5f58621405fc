"""Log-probabilities of completions from one packed forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlprm.models.packing import Pack


def packed_logprobs(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    *,
    width: int,
    temperature: float = 1.0,
    entropy: bool = False,
    fused_backbone: nn.Module | None = None,
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability and entropy, both (rows, width) and zero past a row's end.

    Entropies are zero unless asked for. Given the backbone of a model that has TRL's fused head, that head computes
    the logits in tiles; otherwise those of all distinct completion tokens are held at once.
    """
    device = next(model.parameters()).device
    rows = [row for row, completion in enumerate(completions) if completion]
    # With nothing to score, one token still goes through, because every rank must run forward and backward.
    pack = Pack([[*prompts[row], *completions[row]] for row in rows] or [[0, 0]], device)
    starts = [len(prompts[row]) for row in rows] or [1]

    # A token that several rows share is predicted once.
    parents = torch.zeros_like(pack.tokens)
    for path in pack.paths:
        parents[path[1:]] = path[:-1]
    places = [path[start:] for path, start in zip(pack.paths, starts, strict=True)]
    scored, lookup = torch.cat(places).unique(return_inverse=True)
    if fused_backbone is None:
        values = _plain_head(model, pack, parents[scored], pack.tokens[scored], temperature, entropy)
    else:
        values = _fused_head(model, pack, parents[scored], pack.tokens[scored], fused_backbone)

    grid = torch.full((len(completions), width), len(scored), device=device)  # padding looks up an appended zero
    if rows:
        found = pad_sequence(lookup.split([len(p) for p in places]), batch_first=True, padding_value=len(scored))
        grid[rows, : found.size(1)] = found
    logprobs, entropies = (nn.functional.pad(value, (0, 1))[grid] for value in values)
    return logprobs, entropies


def _plain_head(
    model: nn.Module, pack: Pack, positions: Tensor, targets: Tensor, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    logits = model(**pack.model_inputs(), logits_to_keep=positions).logits.squeeze(0).float()
    distributions = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    logprobs = distributions.gather(1, targets[:, None]).squeeze(1)
    return logprobs, -(distributions.exp() * distributions).sum(-1) if entropy else torch.zeros_like(logprobs)


def _fused_head(
    model: nn.Module, pack: Pack, positions: Tensor, targets: Tensor, backbone: nn.Module
) -> tuple[Tensor, Tensor]:
    def keep_positions(_module: nn.Module, _inputs: tuple, output: dict[str, Tensor]) -> None:
        output["last_hidden_state"] = output["last_hidden_state"][:, positions]

    # The head takes one target a position, but a fork has several; so it is given one hidden state a target.
    with backbone.register_forward_hook(keep_positions):
        output = model(**pack.model_inputs(), shift_labels=targets[None], fused_lm_head=True)
    return output.log_probs[0], torch.zeros_like(output.log_probs[0]) if output.entropy is None else output.entropy[0]
