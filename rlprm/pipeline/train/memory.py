"""How a job is spread over devices: as it is launched, or as a launch config says."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from rlprm.config.paths import RecipePaths
from rlprm.config.recipe import Recipe
from rlprm.config.rewards import PrmSpec
from rlprm.errors import UserError
from rlprm.files.yaml import read_yaml
from rlprm.models.loading import LoraSettings, ModelShape, Placement
from rlprm.models.logprobs import KEPT_LOGITS
from rlprm.rewards.base import BaseReward
from rlprm.rewards.ranking import RankerReward
from rlprm.rewards.sprm import SprmReward


@dataclass(frozen=True)
class Parallelism:
    ranks: int
    stage: int | None
    """ZeRO's; None without DeepSpeed."""
    half_precision: bool
    offloads_optimiser: bool = False
    offloads_weights: bool = False

    @classmethod
    def launched(cls, args: GRPOConfig) -> "Parallelism":
        layout = cls(args.world_size, None, args.bf16 or args.fp16)
        if args.deepspeed_plugin is None:
            return layout
        return layout._with_zero(args.deepspeed_plugin.deepspeed_config)

    def planned(self, config_file: str | None, ranks: int | None, half_precision: bool) -> "Parallelism":
        """For a dry run on another machine than the job's."""
        layout = replace(self, half_precision=half_precision)
        if config_file:
            is_bundled = not Path(config_file).is_file()
            config = read_yaml(
                RecipePaths().require_yaml(Path(config_file).name, "launch") if is_bundled else config_file
            )
            if not isinstance(count := config.get("num_processes"), int) or "distributed_type" not in config:
                raise UserError(f"{config_file} is not a config of accelerate's. Name one such as launch/zero3.yaml.")
            layout = Parallelism(max(count, 1), None, half_precision)
            if own := config.get("deepspeed_config"):
                layout = layout._with_zero(_as_deepspeeds(own))
        return replace(layout, ranks=ranks or layout.ranks)

    def __str__(self) -> str:
        kind = f"ZeRO-{self.stage}" if self.stage is not None else "DDP" if self.ranks > 1 else "one process"
        return kind + " with offload" * (self.offloads_optimiser or self.offloads_weights)

    def _with_zero(self, config: dict[str, Any]) -> "Parallelism":
        zero = config.get("zero_optimization", {})
        optimiser, weights = (zero.get(f"offload_{part}", {}).get("device") for part in ("optimizer", "param"))
        return replace(
            self,
            stage=zero.get("stage", 0),
            offloads_optimiser=optimiser not in (None, "none"),
            offloads_weights=weights not in (None, "none"),
        )


def _as_deepspeeds(section: dict[str, Any]) -> dict[str, Any]:
    if "deepspeed_config_file" in section:
        return read_yaml(section["deepspeed_config_file"])
    offloads = {f"offload_{part}": {"device": section.get(f"offload_{part}_device")} for part in ("optimizer", "param")}
    return {"zero_optimization": {"stage": section.get("zero_stage", 2), **offloads}}


_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "8bit": 1.05, "4bit": 0.6}
_ADAM = 8
_SCORER_TOKENS = 32768
_ZERO_BUFFERS = 2e9  # buckets for reducing, and layers that are fetched ahead
_RUNTIME = 1.5e9  # CUDA's context, and communication


@dataclass
class MemoryEstimate:
    """Bytes, by what takes them."""

    resident: dict[str, float] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    """These take turns, so only the largest counts."""
    apart: dict[str, float] = field(default_factory=dict)
    """On other devices, or at another time."""
    notes: list[str] = field(default_factory=list)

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


class Estimator:
    def __init__(self, recipe: Recipe, args: GRPOConfig, layout: Parallelism, prompt_tokens: int) -> None:
        self._recipe, self._args, self._layout, self._prompt = recipe, args, layout, prompt_tokens
        self._policy, self._estimate = ModelShape.of(recipe.model), MemoryEstimate()
        self._compute = 2 if layout.half_precision else 4
        # Without DeepSpeed, weights that are trained are kept in float32.
        self._stored = self._compute if recipe.lora or layout.stage is not None else 4
        self._completion = args.max_completion_length
        if recipe.tools:
            self._completion += recipe.tools.max_turns * recipe.tools.max_output_tokens

    def estimate(self, plugins: dict[str, BaseReward]) -> MemoryEstimate:
        policy, resident = self._policy, self._estimate.resident
        resident["the policy"] = self._sharded(policy.weights)
        trained = self._trained(policy, policy.weights)
        if self._args.beta and not self._recipe.lora:
            resident["the reference model"] = self._sharded(policy.weights)
        bodies = [policy]
        if critic := getattr(self._args, "critic_model", None):
            bodies.append(ModelShape.of(critic))
            resident["the critic"] = self._sharded(bodies[1].body)
            trained += self._trained(bodies[1], bodies[1].body)
        has_sprm = any(isinstance(reward, SprmReward) for reward in plugins.values())
        trained += 2 * policy.width**2 * has_sprm
        resident["gradients and the optimiser"] = self._optimiser(trained)
        self._estimate.phases |= {"sampling": self._sampling(bodies, has_sprm), "an update": self._update(bodies)}
        self._add_rewards(plugins)
        if self._recipe.warm_start:
            tokens = self._recipe.warm_start.batch_size * (self._prompt + self._completion)
            alone = self._alone(policy, self._recipe.lora, tokens)
            self._estimate.apart["the warm start, beforehand, on one GPU"] = alone
        return self._estimate

    def _sharded(self, weights: int) -> float:
        layout = self._layout
        return 0 if layout.offloads_weights else weights * self._stored / (layout.ranks if layout.stage == 3 else 1)

    def _trained(self, shape: ModelShape, weights: int) -> int:
        return self._recipe.lora.r * shape.linear_sides if self._recipe.lora else weights

    def _optimiser(self, trained: int) -> float:
        layout = self._layout
        if not layout.stage:
            return trained * (4 + _ADAM + 4 * bool(self._recipe.lora))
        gradients = self._compute / (layout.ranks if layout.stage > 1 else 1)
        master = 0 if layout.offloads_optimiser else (4 + 4 + _ADAM) / layout.ranks  # float32 weights and gradients too
        return trained * (gradients + master) + _ZERO_BUFFERS

    def _sampling(self, bodies: list[ModelShape], has_sprm: bool) -> float:
        args, policy, estimate = self._args, self._policy, self._estimate
        gathered = sum(shape.weights for shape in bodies) * self._stored * (self._layout.stage == 3)
        if args.use_vllm and args.vllm_mode == "colocate":
            copy = policy.weights * self._compute / args.vllm_tensor_parallel_size
            estimate.resident["vLLM's copy of the policy"] = copy
            estimate.notes.append(
                f"vLLM's cache adds what is left of {args.vllm_gpu_memory_utilization:.0%} of the GPU."
            )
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

    def _add_rewards(self, plugins: dict[str, BaseReward]) -> None:
        for spec in self._recipe.rewards:
            if spec.prm:
                self._add_prm(spec.name, spec.prm)
            elif isinstance(reward := plugins[spec.name], RankerReward):
                settings = reward.settings
                self._add_scorer(spec.name, None if settings.endpoint else settings.model, settings.placement)
            elif not str(spec.use).startswith("rlprm:"):
                self._estimate.notes.append(f"Any model that '{spec.name}' loads for itself is not counted.")

    def _add_prm(self, name: str, prm: PrmSpec) -> None:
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
            self._estimate.apart[f"training '{name}', beforehand, on one GPU"] = alone

    def _add_scorer(self, name: str, model: str | None, placement: Placement, refreshed: bool = False) -> None:
        estimate = self._estimate
        if model is None:
            estimate.notes.append(f"'{name}' is on a server, and takes none of it.")
            return
        shape = ModelShape.of(model)
        weights = shape.weights * (4 if refreshed else _BYTES.get(placement.precision, self._compute))
        working = (placement.batch_tokens or _SCORER_TOKENS) * self._activations(shape) / shape.layers / 2
        working += shape.weights * (4 + _ADAM) * refreshed
        if devices := placement.device:
            copies = -(-self._layout.ranks // len(devices))
            estimate.apart[f"'{name}': up to {copies} copies on {' or '.join(devices)}"] = copies * (weights + working)
        else:
            estimate.resident[f"the reward '{name}'"] = weights
            estimate.phases["sampling"] += working  # the sampler's cache is still held
