"""A recipe with its data and tools loaded, and its policy, for sampling outside a training run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import always_iterable
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlprm.client import EndpointSettings
from rlprm.config.data import Datasets, DataSettings, load_datasets
from rlprm.config.recipe import Recipe, grader, hub_options, trainer_arguments, validate_recipe
from rlprm.config.resolve import Fields, read_recipe
from rlprm.config.tools import build_tools
from rlprm.errors import UserError, suggest
from rlprm.files.text import printable
from rlprm.models.loading import Placement, load_config, load_tokenizer
from rlprm.pipeline.data_check import prompt_text
from rlprm.rollout.backend import Sampling, frozen_backend
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.grading import Grader
from rlprm.rollout.prompts import ADD_A_TEMPLATE, Prompter
from rlprm.rollout.remote import EndpointBackend, frozen_vllm
from rlprm.runs.folder import ANSWERS, CHECKPOINTS, RunFolder
from rlprm.tools.base import Tool
from rlprm.types import Problem

logger = logging.getLogger(__name__)

NO_DATA = "-"
"""As `data.train`, for a policy that is only measured."""
_SAMPLING_KEYS = ("_length", "_p", "_k", "_kwargs")
_COMPLETION_TOKENS, _BATCH = 256, 96
_THINKING_TOKENS = 1024
_VLLM_BATCH, _VLLM_SHARE = 1024, 0.5  # the rest of the GPU is for a judge


@dataclass(frozen=True)
class LoadedRecipe:
    file: Path
    """A new run's folder is named after it."""
    recipe: Recipe
    data: Datasets
    tools: list[Tool]
    grader: Grader
    earlier: RunFolder | None
    """The run that is resumed or searched. Its own warm start and PRMs are used."""
    resumes: bool

    def sets(self, split: str) -> dict[str, list[Problem]]:
        """By name. Only evaluation can have several."""
        splits = {"train": {"train": self.data.train}, "validation": {"validation": self.data.validation}}
        splits["eval"] = self.data.eval
        if split not in splits:
            raise UserError(f"There is no split '{split}'. {suggest(split, splits)}")
        if not any(splits[split].values()):
            raise UserError(f"There are no {split} problems. Set data.{split}.")
        return splits[split]

    def problems(self, split: str) -> list[Problem]:
        return [*chain(*self.sets(split).values())]

    @contextmanager
    def open_folder(self, may_change: Sequence[str], resumes_from: str = CHECKPOINTS) -> Iterator[RunFolder]:
        """A new folder or the one that is resumed, locked. Only the keys that `may_change` can differ from its own."""
        if self.earlier and self.resumes:
            with self.earlier.locked():
                self.recipe.check_resumes(self.earlier, may_change)
                yield self.earlier
        else:
            with RunFolder.begin(self.recipe.output_dir, self.file.stem, self.recipe.to_yaml(), resumes_from) as folder:
                yield folder

    def dry_run(self, plan: Sequence[str] = ()) -> str:
        """The resolved recipe. Above it, in comments of both YAML and Python, are the plan and one whole prompt."""
        # Users' text starts on the third line, since Python reads "coding:" in the first two as the file's encoding.
        lines = [*plan, "", *chain(*map(self._prompt_lines, self.data.all[:1])), "", *self.data.notes]
        return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines) + self.recipe.to_yaml().rstrip()

    def _prompt_lines(self, problem: Problem) -> list[str]:
        try:
            prompter = make_prompter(self.recipe, self.tools)
        except UserError:  # a dry run needs no network
            system = None if "prompt" in problem.columns else self.recipe.system_prompt
            text, form = "\n\n".join(filter(None, [system, prompt_text(problem)])), "without the model's chat template"
        else:
            ids = prompter.encode_problem(problem)
            text, form = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False), f"in {len(ids):,} tokens"
        return [f"One prompt, {form}:", *(f"| {line}" for line in text.split("\n"))]


def load_recipe(
    source: str | Fields, overrides: Mapping[str, Any], run: RunFolder | None = None, resume: bool = False
) -> LoadedRecipe:
    """For all but GRPO and PPO. `run` is the one whose recipe this is."""
    fields, paths = read_recipe(source, overrides)
    recipe = validate_recipe(fields, source if paths.recipes else "The command").located(paths)
    trainer_arguments(recipe)
    is_trained = run and not (run.path / ANSWERS).exists()  # a search of it gets a folder of its own
    file = paths.recipes[0] if paths.recipes and not is_trained else Path("search")
    earlier = RunFolder.reopen(recipe.output_dir, file) if resume else run
    try:
        data = load_data(recipe, with_training=[each.source for each in recipe.data.train] != [NO_DATA])
    except UserError as error:
        if earlier is None or recipe.rlag:
            raise
        validation = recipe.data.validation if recipe.search and recipe.search.split == "validation" else None
        data = load_data(recipe, recipe.data.model_copy(update={"validation": validation}), with_training=False)
        logger.warning("%s Going on without the training data.", error)
    return LoadedRecipe(file, recipe, data, build_tools(recipe.tools), grader(recipe), earlier, resume)


def load_data(recipe: Recipe, settings: DataSettings | None = None, with_training: bool = True) -> Datasets:
    """With an environment, its problems are checked against that, and left for it to grade."""
    data = load_datasets(settings or recipe.data, with_training)
    if not (data.all and recipe.environments):
        return data
    return data.mapped(partial(recipe.environments.posed, by_gold=any(each.is_outcome for each in recipe.rewards)))


def sampling_inputs(recipe: Recipe) -> list[Any]:
    """For a cache's key: what a model's rollouts and their grades depend on."""
    sampling = {key: value for key, value in recipe.trainer.items() if key.endswith(_SAMPLING_KEYS)}
    prompting = recipe.model_dump(mode="json", include={"system_prompt", "steps", "tools", "environment", "quantize"})
    return [sampling, prompting, [spec.options for spec in recipe.rewards if spec.is_outcome]]


def plugin_sources(recipe: Recipe) -> list[str]:
    """For a cache's key: the code of its step splitter and environments, where they are in files."""
    references = [str(recipe.steps.split), *(recipe.environment.references if recipe.environment else ())]
    files = (reference.rpartition(":")[0] for reference in references)
    return [Path(file).read_bytes().hex() for file in files if file.endswith(".py")]


def make_prompter(recipe: Recipe, tools: Sequence[Tool]) -> Prompter:
    tokenizer, options = load_tokenizer(recipe.model, **hub_options(recipe)), recipe.trainer.get("chat_template_kwargs")
    return Prompter(tokenizer, recipe.system_prompt, options, tools, recipe.tools, recipe.environments)


def check_prompt_lengths(
    recipe: Recipe, tools: Sequence[Tool], problems: Sequence[Problem], completion_tokens: int | None = None
) -> int:
    """Returns a context length that holds any rollout, with room for a prompt that was not tried, or given steps."""
    config = load_config(recipe.model, **hub_options(recipe))
    prompter = make_prompter(recipe, tools)
    context = 2 * prompter.check_lengths(problems, config, completion_tokens or _completion_tokens(recipe))
    if prompter.tokenizer.chat_template is None:
        logger.warning("%s has no chat template, so it is prompted in plain text. %s", recipe.model, ADD_A_TEMPLATE)
    return min(context, getattr(config.get_text_config(), "max_position_embeddings", None) or context)


def check_room_to_think(recipe: Recipe, limit: int | None = None) -> None:
    """Every rollout would be cut off. A warm start teaches a model to be brief."""
    limit = limit or _completion_tokens(recipe)
    if limit < _THINKING_TOKENS and not recipe.warm_start and make_prompter(recipe, ()).thinks_unasked:
        raise UserError(
            f"{recipe.model} thinks before it answers, and would be cut off at {limit} tokens. Raise "
            f"trainer.max_completion_length to {_THINKING_TOKENS} or more. Or set enable_thinking in "
            "trainer.chat_template_kwargs: to false if this model can answer at once, or to true to go on as it is."
        )


def make_chains(recipe: Recipe, tools: Sequence[Tool], model: PreTrainedModel | None) -> Chains:
    """Rollouts are prompted, sampled and cut into steps as in training."""
    prompter, own_ends = make_prompter(recipe, tools), model and model.generation_config.eos_token_id
    ends = {prompter.end_token, prompter.tokenizer.eos_token_id, *always_iterable(own_ends)} - {None}
    given = trainer_arguments(recipe)
    filters = {name: given[name] for name in ("temperature", "top_p", "top_k", "min_p") if name in given}
    return Chains(prompter, Sampling(_completion_tokens(recipe), tuple(sorted(ends)), **filters), recipe.steps, size=1)


def frozen_model(recipe: Recipe, weights: str, devices: Sequence[str] = ()) -> PreTrainedModel:
    """`weights` is the model's name or folder."""
    precision = recipe.quantize or ("float32" if recipe.trainer.get("bf16") is False else "auto")
    return Placement(device=list(devices), precision=precision).load(
        AutoModelForCausalLM, weights, **hub_options(recipe)
    )


def frozen_policy(
    recipe: Recipe, source: str | PreTrainedModel | EndpointSettings, tools: Sequence[Tool]
) -> FrozenPolicy:
    """From a model's name or folder, a model that is loaded already, or a server."""
    batch_size = trainer_arguments(recipe).get("per_device_eval_batch_size") or _BATCH
    if isinstance(source, EndpointSettings):
        chains = make_chains(recipe, tools, None)
        backend = EndpointBackend(source, recipe.model, chains.prompter.tokenizer)
        return FrozenPolicy(recipe.model, backend, chains, batch_size)
    model = frozen_model(recipe, source) if isinstance(source, str) else source
    return FrozenPolicy(recipe.model, frozen_backend(model), make_chains(recipe, tools, model), batch_size)


def vllm_policy(recipe: Recipe, weights: str, tools: Sequence[Tool], problems: Sequence[Problem]) -> FrozenPolicy:
    """Colocated even if the recipe trains with a server, whose weights only one process can set."""
    model, given = frozen_model(recipe, weights, ["cpu"]), trainer_arguments(recipe)
    chains = make_chains(recipe, tools, model)
    backend = frozen_vllm(
        model,
        chains.prompter.tokenizer,
        chains.sampling,
        gpu_memory_utilization=given.get("vllm_gpu_memory_utilization", _VLLM_SHARE),
        max_model_length=given.get("vllm_max_model_length") or check_prompt_lengths(recipe, tools, problems),
        max_num_seqs=_VLLM_BATCH,
        trust_remote_code=hub_options(recipe)["trust_remote_code"],
    )
    return FrozenPolicy(recipe.model, backend, chains, _VLLM_BATCH)


def _completion_tokens(recipe: Recipe) -> int:
    return trainer_arguments(recipe).get("max_completion_length") or _COMPLETION_TOKENS
