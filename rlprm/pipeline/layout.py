"""How a job is spread over devices: as it is launched, or as a launch config says."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from rlprm.errors import UserError
from rlprm.files.yaml import read_yaml
from rlprm.pipeline.places import Places


@dataclass(frozen=True)
class Layout:
    ranks: int
    stage: int | None
    """ZeRO's; None without DeepSpeed."""
    half_precision: bool
    offloads_optimiser: bool = False
    offloads_weights: bool = False

    @classmethod
    def launched(cls, args: GRPOConfig) -> "Layout":
        layout = cls(args.world_size, None, args.bf16 or args.fp16)
        if args.deepspeed_plugin is None:
            return layout
        return layout._with_zero(args.deepspeed_plugin.deepspeed_config)

    def planned(self, config_file: str | None, ranks: int | None, half_precision: bool) -> "Layout":
        """For a dry run on another machine than the job's."""
        layout = replace(self, half_precision=half_precision)
        if config_file:
            is_bundled = not Path(config_file).is_file()
            config = read_yaml(Places().require_yaml(Path(config_file).name, "launch") if is_bundled else config_file)
            if not isinstance(count := config.get("num_processes"), int) or "distributed_type" not in config:
                raise UserError(f"{config_file} is not a config of accelerate's. Name one such as launch/zero3.yaml.")
            layout = Layout(max(count, 1), None, half_precision)
            if own := config.get("deepspeed_config"):
                layout = layout._with_zero(_as_deepspeeds(own))
        return replace(layout, ranks=ranks or layout.ranks)

    def __str__(self) -> str:
        kind = f"ZeRO-{self.stage}" if self.stage is not None else "DDP" if self.ranks > 1 else "one process"
        return kind + " with offload" * (self.offloads_optimiser or self.offloads_weights)

    def _with_zero(self, config: dict[str, Any]) -> "Layout":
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
