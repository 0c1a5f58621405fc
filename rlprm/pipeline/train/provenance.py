"""What a run began from, exactly: its base model's revision, and digests of its data."""

import json
from collections.abc import Iterable, Sequence
from hashlib import file_digest, sha256
from pathlib import Path
from statistics import mode
from typing import Any

from transformers.utils.hub import cached_file, extract_commit_hash

from rlprm.config.data import Datasets, DataSettings
from rlprm.config.recipe import Recipe, hub_options
from rlprm.models.loading import base_of_adapter
from rlprm.types import Passage, Problem


def base_of(model: str) -> str:
    return base_of_adapter(model) or model


def revision_of(base: str, revision: str | None = None) -> str | None:
    """A hub model's commit. For a folder, the SHA-256 of its weights' file, or of the digests of several."""
    if not Path(base).is_dir():
        return extract_commit_hash(cached_file(base, "config.json", revision=revision), None)
    files = sorted([*Path(base).glob("model*.safetensors"), *Path(base).glob("pytorch_model*.bin")])
    digests = list(map(_sha256, files))
    return f"sha256:{digests[0] if len(digests) == 1 else sha256(''.join(digests).encode()).hexdigest()}"


def origins(recipe: Recipe, data: Datasets) -> dict[str, Any]:
    """For the summary."""
    base = base_of(recipe.model)
    model = {"name": base, "revision": revision_of(base, hub_options(recipe).get("revision"))}
    return {"base_model": model, "data_files": _file_digests(recipe.data), "system_prompt": _system(recipe, data.train)}


def _file_digests(data: DataSettings) -> dict[str, str]:
    """Of each source that is a file, by its name and its key, as `sha256sum` gives them."""
    splits = {"train": data.train, "validation": data.validation, "eval": data.eval}
    listed = ((split, own) for split, own in splits.items() if isinstance(own, list))
    files = ((f"data.{split}.{n}", Path(each.source)) for split, own in listed for n, each in enumerate(own))
    return {f"{file.name} ({key})": _sha256(file) for key, file in files if file.is_file()}


def _system(recipe: Recipe, problems: Sequence[Problem]) -> str | None:
    """The one that the policy saw most. A `prompt` column has its own, or none."""

    def of(problem: Problem) -> str | None:
        match problem.columns.get("prompt"):
            case None:
                return recipe.system_prompt
            case [{"role": "system", "content": str(text)}, *_]:
                return text
        return None

    return mode(map(of, problems)) if problems else recipe.system_prompt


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
