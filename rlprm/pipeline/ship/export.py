"""A run's policy as a folder that stands alone: merged weights, its prompt and tools, its PRM and a card."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from rlprm.config.recipe import Recipe, model_options
from rlprm.config.scorers import ScorerSpec
from rlprm.errors import UserError, writing
from rlprm.files.yaml import dump_yaml
from rlprm.knowledge.base import load_knowledge
from rlprm.models.loading import base_of_adapter, merged_policy
from rlprm.pipeline.loading import NO_DATA, make_chains
from rlprm.pipeline.ship.card import write_export_card
from rlprm.pipeline.train.provenance import base_of, revision_of
from rlprm.pipeline.trained import EXPORTED, load_trained, scorer_of
from rlprm.rollout.chains import Chains
from rlprm.runs.folder import ANSWERS, RunFolder
from rlprm.runs.storage import staged
from rlprm.scorers import sprm
from rlprm.tasks.answers import CheckerSettings

_PROMPTING = {"seed", "system_prompt", "steps", "tools", "environment"}
_SAMPLING = (
    "max_completion_length",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "chat_template_kwargs",
    "trust_remote_code",
)
_OF_TRAINING = ("recent.jsonl", "upkeep.json", "checkpoint-*", "rewards", "*.pt", "*.pth", "training_args.bin")
_OF_AN_ADAPTER = ("adapter_*", "README.md")
_READING = {"evidence", "max_context_chars"}


def export(source: str, out: Path, dtype: str = "float32") -> str:
    """`source` is a finished run, or a folder of weights in one. Returns the report for the terminal."""
    place, run = out.expanduser().resolve(), RunFolder.around(Path(source).expanduser())
    if place == Path.cwd() or place.is_file() or (place.is_dir() and any(place.iterdir())):
        raise UserError(f"{out} is in use. Choose another --out.")
    if run is None or (run.path / ANSWERS).exists():
        raise UserError(f"{source} is no run of training. Name one's folder, or its final/, best/ or a checkpoint.")
    job = load_trained(source, {}, with_data=False)
    recipe, summary = job.recipe, run.summary() if run.is_finished else {}
    scorer = scorer_of(job, recipe.model)
    model = merged_policy(recipe.model, _pinned(recipe, summary.get("base_model")), dtype)
    chains = make_chains(recipe, job.tools, model)
    with writing(out, "Choose another --out."), staged(place) as folder:
        _save_policy(model, chains, folder)
        settings = _Bundle(folder, is_exact=dtype == "float32").settings(recipe, scorer)
        (folder / EXPORTED).write_text(dump_yaml(settings), encoding="utf-8")
        write_export_card(folder, run, Path(recipe.model).name, chains, has_prm=scorer is not None)
    lines = [f"Exported to {out}. Next: rlprm answer {out} questions.csv --out answers.csv"]
    return "\n".join(lines + ["The run has no PRM, so steps get scores only with --prm."] * (scorer is None))


def _pinned(recipe: Recipe, recorded: dict[str, Any] | None) -> dict[str, Any]:
    """An adapter is only right on the very weights that it was trained on."""
    options = model_options(recipe)
    if not (recorded and recorded["revision"] and base_of_adapter(recipe.model)):
        return options
    if not Path(base := base_of(recipe.model)).is_dir():
        return options | {"revision": recorded["revision"]}
    if revision_of(base) != recorded["revision"]:
        raise UserError(f"The weights in {base} have changed since the run began. Restore them.")
    return options


def _save_policy(model: PreTrainedModel, chains: Chains, folder: Path) -> None:
    """`generate` is made greedy, since the base model's own temperature and penalties were never trained with."""
    sampling, tokenizer = chains.sampling, chains.prompter.tokenizer
    ends = {"eos_token_id": list(sampling.end_tokens), "pad_token_id": tokenizer.pad_token_id}
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=sampling.max_tokens, **ends)
    model.save_pretrained(folder)
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = chains.prompter.undated(tokenizer.chat_template)
    tokenizer.save_pretrained(folder)


class _Bundle:
    """Copies into a folder the files that settings name, and names them from there."""

    def __init__(self, folder: Path, is_exact: bool) -> None:
        self._folder, self._is_exact = folder, is_exact

    def settings(self, recipe: Recipe, scorer: ScorerSpec | None) -> dict[str, Any]:
        """A recipe with only what answering needs. Its paths are relative to the folder."""
        fields = {"format": recipe.format, "model": ".", **recipe.model_dump(mode="json", include=_PROMPTING)}
        fields["data"] = {"train": NO_DATA, **recipe.data.model_dump(mode="json", include=_READING)}
        fields["trainer"] = {key: recipe.trainer[key] for key in _SAMPLING if key in recipe.trainer}
        # In bf16 the merged weights would lose part of what was learnt.
        fields["trainer"] |= {"preset": None} | ({"bf16": False} if self._is_exact else {})
        fields["steps"]["split"] = self._plugin(fields["steps"]["split"])
        if tools := fields["tools"]:
            tools["use"] = list(map(self._plugin, tools["use"]))
            tools["search"]["knowledge"] = self._knowledge(tools["search"]["knowledge"], "search_knowledge.jsonl")
        if environment := fields.get("environment"):
            use = environment["use"]
            environment["use"] = (
                self._plugin(use) if isinstance(use, str) else {k: self._plugin(v) for k, v in use.items()}
            )
        checkers = [spec.options for spec in recipe.rewards if spec.is_outcome][:1] or [{}]
        checker = {key: value for key, value in checkers[0].items() if key in CheckerSettings.model_fields}
        if (judge := checkers[0].get("judge")) and not Path(judge["model"]).exists():
            checker["judge"] = judge
        fields["rewards"] = [{"name": "outcome", "use": "rlprm:OutcomeReward", "options": checker}]
        if scorer:
            fields["rewards"].append({"name": "prm", "prm": self._scorer(scorer, recipe.model)})
        return fields

    def _scorer(self, spec: ScorerSpec, policy: str) -> dict[str, Any]:
        fields = spec.model_dump(mode="json", include={"server", "judge", "public"}, exclude_none=True)
        if spec.path == policy:  # an SPRM head on this very policy
            shutil.copy(Path(policy, sprm.FILE), self._folder)
            return {"path": "."}
        if spec.path:
            fields["path"] = self._model(spec.path)
        for section in filter(None, map(fields.get, ("judge", "public"))):
            section["model"] = section["model"] if section.get("endpoint") else self._model(section["model"])
        is_own = spec.path and spec.knowledge and Path(spec.knowledge).is_relative_to(spec.path)
        return fields | ({} if is_own else {"knowledge": self._knowledge(spec.knowledge, "prm_knowledge.jsonl")})

    def _model(self, name: str) -> str:
        """A judge's or an SPRM's adapter is merged, since it names its base by a path."""
        if not Path(name).is_dir():
            return name
        is_adapter, copy = base_of_adapter(name), self._folder / "prm"
        shutil.copytree(name, copy, ignore=shutil.ignore_patterns(*_OF_TRAINING, *_OF_AN_ADAPTER * bool(is_adapter)))
        if is_adapter:
            merged_policy(name, {}, "float32").save_pretrained(copy)
        return copy.name

    def _knowledge(self, source: str | None, name: str) -> str | None:
        if source:
            lines = (json.dumps(asdict(passage)) + "\n" for passage in load_knowledge(source))
            (self._folder / name).write_text("".join(lines), encoding="utf-8")
        return source and name

    def _plugin(self, reference: str) -> str:
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py"):
            return reference
        if (copy := self._folder / Path(file).name).exists() and copy.read_bytes() != Path(file).read_bytes():
            raise UserError(
                f"Two of the run's plug-ins are in files called {copy.name}. Rename one in its recipe.yaml."
            )
        shutil.copyfile(file, copy)
        return f"{copy.name}:{name}"
