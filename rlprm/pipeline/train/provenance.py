"""What a run began from, exactly: its base model's revision, and digests of its data."""

import json
from collections.abc import Iterable, Mapping, Sequence
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from rlprm.config.data import Datasets, DataSettings
from rlprm.models.loading import base_of_adapter, load_config
from rlprm.types import Passage, Problem


def base_of(model: str) -> str:
    return base_of_adapter(model) or model


def revision_of(base: str, hub_options: Mapping[str, Any]) -> str | None:
    """A hub model's commit. For a folder, the SHA-256 of its weights' file, or of the digests of several."""
    if not Path(base).is_dir():
        return getattr(load_config(base, **hub_options), "_commit_hash", None)
    files = sorted([*Path(base).glob("model*.safetensors"), *Path(base).glob("pytorch_model*.bin")])
    digests = list(map(_sha256, files))
    return f"sha256:{digests[0] if len(digests) == 1 else sha256(''.join(digests).encode()).hexdigest()}"


def file_digests(data: DataSettings) -> dict[str, str]:
    """Of each source that is a file, by its split and its name, as `sha256sum` gives them."""
    splits = {"train": data.train, "validation": data.validation, "eval": data.eval}
    files = ((split, Path(each.source)) for split, own in splits.items() if isinstance(own, list) for each in own)
    return {f"{file.name} ({split})": _sha256(file) for split, file in files if file.is_file()}


def problem_digests(data: Datasets, knowledge: Sequence[Passage]) -> dict[str, str]:
    """By recipe key. They are of what was read, so a file may be saved again or copied."""
    splits = {"train": data.train, "validation": data.validation}
    splits |= {f"eval: {name}": problems for name, problems in data.eval.items()}
    digests = {f"data.{split}": _digest(map(_contents, problems)) for split, problems in splits.items()}
    return digests | ({"rlag.knowledge": _digest(passage.text for passage in knowledge)} if knowledge else {})


def _contents(problem: Problem) -> list[Any]:
    query, gold = problem.query, problem.reference
    columns = [(str(name), problem.columns[name]) for name in sorted(problem.columns, key=str)]
    return [query.asked, query.context, gold.answer, gold.aliases, gold.steps, columns]


def _digest(items: Iterable[Any]) -> str:
    digest = sha256()
    for item in items:  # the repr of an object, such as an image, may hold its address
        digest.update(json.dumps(item, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()
