"""PPO's arguments. Each checkpoint's training_args.bin names the class by this module, which therefore cannot move."""

from dataclasses import dataclass

from trl import GRPOConfig

__all__ = ["GRPOConfig", "PPOConfig"]


@dataclass
class PPOConfig(GRPOConfig):
    """TRL's `GRPOConfig`, with the names that its former PPO trainer gave to the rest.

    `beta` is the coefficient of a KL penalty in the reward, `epsilon` clips the policy's ratio, `num_iterations` is
    the number of epochs over each batch, and `num_generations` may be 1.
    """

    num_generations: int = 1
    num_generations_eval: int | None = 1
    ddp_find_unused_parameters: bool | None = False
    """DDP would take the critic for unused, since its values are not among the policy's outputs."""
    gamma: float = 1.0
    lam: float = 0.95
    vf_coef: float = 0.1
    cliprange_value: float = 0.2
    whiten_advantages: bool = True
    critic_model: str | None = None
    """A model with the policy's tokenizer. Without one, the critic is a head on the policy."""
    critic_learning_rate: float | None = None
    """By default the policy's."""

    def __post_init__(self) -> None:
        if lone := self.num_generations == 1:  # TRL insists on a group that divides the batch, which a critic needs not
            passes = self.steps_per_generation or self.gradient_accumulation_steps
            self.num_generations = self.generation_batch_size or self.per_device_train_batch_size * passes
        super().__post_init__()
        if lone:
            self.num_generations = 1

        for name in ("gamma", "lam"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}. Make it from 0 to 1.")
        for name in ("vf_coef", "cliprange_value", "critic_learning_rate"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ValueError(f"{name} is {getattr(self, name)}. Make it more than 0.")
        defaults = {"scale_rewards": "group", "multi_objective_aggregation": "sum_then_normalize"}
        for name, default in (defaults | {"sync_ref_model": False, "ddp_find_unused_parameters": False}).items():
            if getattr(self, name) != default:
                raise ValueError(f"{name} does not apply to PPO. Remove it.")
