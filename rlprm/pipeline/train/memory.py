"""An estimate of the memory on each GPU, from the models' shapes. It has not been compared with a GPU's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trl import GRPOConfig

from rlprm.config.recipe import Recipe
from rlprm.config.resolve import RecipePaths
from rlprm.config.rewards import PrmSpec
from rlprm.errors import UserError
from rlprm.files.yaml import read_yaml
from rlprm.models.loading import LoraSettings, ModelShape, Placement
from rlprm.models.logprobs import KEPT_LOGITS
from rlprm.rewards.functions import ModelReward
from rlprm.rewards.judged import RubricReward
from rlprm.rewards.manager import RewardManager
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.ranking import RankerReward
from rlprm.rewards.sprm import SprmReward
from rlprm.rewards.teacher import TeacherReward
from rlprm.scorers.forest import ForestPRM
from rlprm.types import Problem

_CHARACTERS_A_TOKEN = 3
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "8bit": 1.05, "4bit": 0.6}
_ADAM = 8
_OFFLOADS = ("optimizer", "param")
_SCORER_TOKENS = 32768
_ZERO_BUFFERS = 2e9  # buckets for reducing, and layers that are fetched ahead
_RUNTIME = 1.5e9  # CUDA's context, and communication


@dataclass(frozen=True)
class Parallelism:
    """How a job is spread over devices: as it is launched, or as a launch config says."""

    ranks: int
    stage: int | None
    """ZeRO's; None without DeepSpeed."""
    half_precision: bool
    offloaded: tuple[str, ...] = ()
    """Of `optimizer` and `param`."""

    @classmethod
    def launched(cls, args: GRPOConfig) -> Self:
        layout = cls(args.world_size, None, args.bf16 or args.fp16)
        return layout._with_zero(args.deepspeed_plugin.deepspeed_config) if args.deepspeed_plugin else layout

    def planned(self, config_file: str | None, ranks: int | None, half_precision: bool) -> "Parallelism":
        """For a dry run on another machine than the job's."""
        if not config_file:
            return replace(self, ranks=ranks or self.ranks, half_precision=half_precision)
        is_bundled = not Path(config_file).is_file()
        config = read_yaml(RecipePaths().require_yaml(Path(config_file).name, "launch") if is_bundled else config_file)
        if not isinstance(count := config.get("num_processes"), int) or "distributed_type" not in config:
            raise UserError(f"{config_file} is not a config of accelerate's. Name one such as launch/zero3.yaml.")
        layout = Parallelism(ranks or max(count, 1), None, half_precision)
        if not (own := config.get("deepspeed_config")):
            return layout
        if "deepspeed_config_file" in own:
            return layout._with_zero(read_yaml(own["deepspeed_config_file"]))
        offloads = {f"offload_{part}": {"device": own.get(f"offload_{part}_device")} for part in _OFFLOADS}
        return layout._with_zero({"zero_optimization": {"stage": own.get("zero_stage", 2), **offloads}})

    def __str__(self) -> str:
        kind = f"ZeRO-{self.stage}" if self.stage is not None else "DDP" if self.ranks > 1 else "one process"
        return f"{kind} with offload" if self.offloaded else kind

    def _with_zero(self, config: dict[str, Any]) -> Self:
        zero = config.get("zero_optimization", {})
        offloaded = (part for part in _OFFLOADS if zero.get(f"offload_{part}", {}).get("device") not in (None, "none"))
        return replace(self, stage=zero.get("stage", 0), offloaded=tuple(offloaded))


class MemoryEstimate:
    """Bytes, by what takes them."""

    def __init__(
        self, recipe: Recipe, args: GRPOConfig, rewards: RewardManager, problems: list[Problem], layout: Parallelism
    ) -> None:
        self.resident: dict[str, float] = {}
        self.phases: dict[str, float] = {}  # these take turns, so only the largest counts
        self.apart: dict[str, float] = {}  # on other devices, or at another time
        self.notes: list[str] = []

        self._recipe, self._args, self._layout, self._policy = recipe, args, layout, ModelShape.of(recipe.model)
        longest = max(len(problem.query.context) + len(problem.query.asked) for problem in problems)
        self._prompt = (longest + len(recipe.system_prompt or "")) // _CHARACTERS_A_TOKEN
        self._compute = 2 if layout.half_precision else 4
        # Without DeepSpeed, weights that are trained are kept in float32.
        self._stored = self._compute if recipe.lora or layout.stage is not None else 4
        self._completion = args.max_completion_length
        if recipe.tools and not recipe.environment:
            self._completion += recipe.tools.max_turns * recipe.tools.max_output_tokens
        self._add_training(has_sprm=any(isinstance(each.reward, SprmReward) for each in rewards))
        self._add_rewards(rewards)

    @property
    def tensors(self) -> float:
        return sum(self.resident.values()) + max(self.phases.values())

    def lines(self) -> Iterator[str]:
        yield f"Memory on each GPU: about {(self.tensors + _RUNTIME) / 1e9:.1f} GB, by a rough estimate."
        sections = {
            "Always:": self.resident | {"CUDA itself": _RUNTIME},
            "And the largest of:": self.phases,
            "Apart from that:": self.apart,
        }
        for title, parts in sections.items():
            yield from [f"  {title}"] if parts else ()
            yield from (f"  {size / 1e9:7.1f} GB  {name}" for name, size in parts.items())
        yield from (f"  {note}" for note in self.notes)

    def _add_training(self, has_sprm: bool) -> None:
        policy, resident = self._policy, self.resident
        resident["the policy"] = self._sharded(policy.weights) - self._saved_by_quantising()
        trained = self._trained(policy, policy.weights)
        if self._args.beta and not self._recipe.lora:
            resident["the reference model"] = self._sharded(policy.weights)
        bodies = [policy]
        if critic := getattr(self._args, "critic_model", None):
            bodies.append(ModelShape.of(critic))
            resident["the critic"] = self._sharded(bodies[1].body)
            trained += self._trained(bodies[1], bodies[1].body)
        trained += 2 * policy.width**2 * has_sprm
        resident["gradients and the optimiser"] = self._optimiser(trained)
        self.phases |= {"sampling": self._sampling(bodies, has_sprm), "an update": self._update(bodies)}
        if self._recipe.warm_start:
            tokens = self._recipe.warm_start.batch_size * (self._prompt + self._completion)
            alone = self._alone(policy, self._recipe.lora, tokens)
            self.apart["the warm start, beforehand"] = alone - self._saved_by_quantising()
            if (sampled := self._recipe.warm_start.sampled) and sampled.teacher and not sampled.endpoint:
                self.apart["its teacher, beforehand"] = ModelShape.of(sampled.teacher).weights * self._compute

    def _saved_by_quantising(self) -> float:
        """Embeddings and the head stay whole."""
        policy, bits = self._policy, self._recipe.quantize
        return (policy.body - policy.vocabulary * policy.width) * (self._stored - _BYTES[bits]) if bits else 0

    def _sharded(self, weights: int) -> float:
        layout = self._layout
        return 0 if "param" in layout.offloaded else weights * self._stored / (layout.ranks if layout.stage == 3 else 1)

    def _trained(self, shape: ModelShape, weights: int) -> int:
        return self._recipe.lora.r * shape.linear_sides if self._recipe.lora else weights

    def _optimiser(self, trained: int) -> float:
        layout = self._layout
        if not layout.stage:
            return trained * (4 + _ADAM + 4 * bool(self._recipe.lora))
        gradients = self._compute / (layout.ranks if layout.stage > 1 else 1)
        master = 0 if "optimizer" in layout.offloaded else (4 + 4 + _ADAM) / layout.ranks  # all three in float32
        return trained * (gradients + master) + _ZERO_BUFFERS

    def _sampling(self, bodies: list[ModelShape], has_sprm: bool) -> float:
        args, policy = self._args, self._policy
        gathered = sum(shape.weights for shape in bodies) * self._stored * (self._layout.stage == 3)
        if args.use_vllm and args.vllm_mode == "colocate":
            copy = policy.weights * self._compute / args.vllm_tensor_parallel_size
            self.resident["vLLM's copy of the policy"] = copy
            self.notes.append(f"vLLM's cache adds what is left of {args.vllm_gpu_memory_utilization:.0%} of the GPU.")
        if args.use_vllm:
            return gathered if self._recipe.lora or has_sprm else 0  # to merge an adapter, or to score
        rollouts = args.per_device_train_batch_size * args.steps_per_generation
        batches = [(rollouts // args.num_generations, rollouts)]
        if self._recipe.data.eval or self._recipe.data.validation:
            batches.append((args.per_device_eval_batch_size,) * 2)
        cached = 2 * policy.layers * policy.key_width * self._compute
        one_layer = self._activations(policy) / policy.layers / 2
        return gathered + max(
            (prompts * self._prompt + rows * self._completion) * cached
            + max(prompts * self._prompt * one_layer, 16 * rows * policy.vocabulary)
            for prompts, rows in batches
        )

    def _update(self, bodies: list[ModelShape]) -> float:
        args, rows = self._args, self._args.per_device_train_batch_size
        prompts = -(-rows // args.num_generations) if self._recipe.share_prefixes else rows
        tokens = prompts * self._prompt + rows * self._completion
        checkpoints = self._recipe.trainer.get("activation_checkpointing", True)
        logits = 16 * min(KEPT_LOGITS, rows * self._completion * self._policy.vocabulary)
        return logits + tokens * sum(self._activations(shape, checkpoints) for shape in bodies)

    def _activations(self, shape: ModelShape, checkpoints: bool = False) -> float:
        """For one token. A layer keeps about the inputs and outputs of its linear layers."""
        kept = shape.linear_sides * self._compute
        return shape.layers * shape.width * self._stored + 2 * kept / shape.layers if checkpoints else kept

    def _alone(self, shape: ModelShape, lora: LoraSettings | None, tokens: int) -> float:
        weights = shape.weights * self._compute + 16 * lora.r * shape.linear_sides if lora else 16 * shape.weights
        return weights + tokens * self._activations(shape, checkpoints=True)

    def _add_rewards(self, rewards: RewardManager) -> None:
        for spec, each in zip(self._recipe.rewards, rewards, strict=True):
            if spec.prm:
                self._add_prm(spec.name, spec.prm)
            elif settings := _model_of(each.reward):
                is_served = getattr(settings, "endpoint", None)
                self._add_scorer(spec.name, None if is_served else settings.model, settings.placement)
            elif not str(spec.use).startswith("rlprm:"):
                self.notes.append(f"Any model that '{spec.name}' loads for itself is not counted.")

    def _add_prm(self, name: str, prm: PrmSpec) -> None:
        if prm.kind == ForestPRM.kind if prm.is_ready_made else prm.training.is_forest:
            return
        model = prm.judge or prm.public
        if prm.server or (prm.judge and prm.judge.endpoint):
            self._add_scorer(name, None, prm.placement)
            return
        source = model.model if model else prm.path or prm.training.backbone
        self._add_scorer(name, source, prm.placement, refreshed=bool(prm.upkeep and prm.upkeep.mode == "refresh"))
        if not prm.is_ready_made:
            training = prm.training
            tokens = training.batch_size * min(training.max_tokens, self._prompt + self._completion)
            alone = self._alone(ModelShape.of(source), training.lora, tokens)
            self.apart[f"training '{name}', beforehand"] = alone

    def _add_scorer(self, name: str, model: str | None, placement: Placement, refreshed: bool = False) -> None:
        if model is None:
            self.notes.append(f"'{name}' is on a server, and takes none of it.")
            return
        shape = ModelShape.of(model)
        weights = shape.weights * (4 if refreshed else _BYTES.get(placement.precision, self._compute))
        working = (placement.batch_tokens or _SCORER_TOKENS) * self._activations(shape) / shape.layers / 2
        working += shape.weights * (4 + _ADAM) * refreshed
        if devices := placement.device:
            copies = -(-self._layout.ranks // len(devices))
            self.apart[f"'{name}': up to {copies} copies on {' or '.join(devices)}"] = copies * (weights + working)
        else:
            self.resident[f"the reward '{name}'"] = weights
            self.phases["sampling"] += working  # the sampler's cache is still held


def _model_of(reward: Any) -> Any:
    """The settings of the model that a built-in reward loads, if it does."""
    if isinstance(reward, RankerReward | RubricReward | TeacherReward | ModelReward):
        return reward.settings
    return reward.judge if isinstance(reward, OutcomeReward) else None
