"""Reading a reward head out of a checkpoint, so that its repository's code need not run."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from rlprm.errors import UserError
from rlprm.models.loading import explaining_load_errors


def head_in_checkpoint(name: str) -> nn.Module:
    """The linear layers that the checkpoint holds beside its backbone, in order, with a ReLU between each two."""
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    weights: dict[str, Tensor] = {}
    with explaining_load_errors(name):
        for file in _weight_files(find):
            if file.endswith(".safetensors"):
                with safe_open(file, "pt") as stored:
                    weights |= {key: stored.get_tensor(key) for key in stored.keys() if _is_head(key)}  # noqa: SIM118
            else:
                stored = torch.load(file, "cpu", weights_only=True, mmap=True)
                weights |= {key: value for key, value in stored.items() if _is_head(key)}
    layers: list[nn.Module] = []
    for key in sorted(key.removesuffix("weight") for key in weights if key.endswith("weight")):
        outputs, inputs = weights[f"{key}weight"].shape
        layer = nn.Linear(inputs, outputs, bias=f"{key}bias" in weights)
        layer.load_state_dict({part: weights[key + part] for part in layer.state_dict()})
        layers += [layer, nn.ReLU()]
    if not layers or layers[-2].out_features not in (1, 2):
        raise UserError(f"{name} holds no reward head beside its backbone. Check its `layout`.")
    return nn.Sequential(*layers[:-1])


def _weight_files(find: Callable[[str], str | None]) -> list[str]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if file := find(whole):
            return [file]
        if index := find(f"{whole}.index.json"):
            shards = json.loads(Path(index).read_text())["weight_map"]
            return [str(find(shard)) for shard in {shard for key, shard in shards.items() if _is_head(key)}]
    return []


def _is_head(key: str) -> bool:
    return not re.search(r"(^|\.)(layers|embed_tokens|norm|lm_head)\.", key)
