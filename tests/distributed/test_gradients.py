"""Two real ranks against one process. launch/test_matrix.sh runs every case under every config."""

from functools import cache
from itertools import product
from pathlib import Path

import one_update
import pytest
import torch
from launching import WHOLE_MATRIX, accelerate_launch, under, weights

QUICK = {
    "ddp": ["grpo+lora+reference+trees+tools", "ppo+sprm+tools", "grpo+idle"],
    "zero3": ["grpo+reference+trees+tools+checkpointing", "grpo+lora+reference+sprm", "ppo+critic", "grpo+idle", "prm"],
}
SLOW = {
    "zero2": ["grpo+reference+sprm", "ppo+lora+critic+tools", "grpo+idle"],
    "zero3": ["grpo+lora+vllm+tools", "ppo+lora+reference+tools", "prm+lora"],
}
METHODS = ["grpo", "grpo+trees", "grpo+tools", "grpo+sprm", "grpo+trees+tools+sprm+checkpointing", "grpo+vllm+tools"]
METHODS += ["ppo", "ppo+critic", "ppo+tools+sprm+checkpointing", "ppo+vllm+colocated+tools"]
EVERY_CASE = ["".join(words) for words in product(METHODS, ["", "+lora"], ["", "+reference"])]
EVERY_CASE += ["grpo+idle", "prm", "prm+lora"]
MATRIX = dict.fromkeys(["ddp", "zero2", "zero3", "zero3_offload"], EVERY_CASE) if WHOLE_MATRIX else {}
PLANTED = "grpo+planted"


def pairs(*tables):
    return list(dict.fromkeys((config, case) for table in tables for config in table for case in table[config]))


def parameters(wanted):
    quick = pairs(QUICK, {config: [PLANTED] for config in QUICK})
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in wanted]


@pytest.fixture(scope="module")
def compare(request, tmp_path_factory):
    """The largest distance between the two gradients, over the length of one process's, in the policy or a head."""
    folder = tmp_path_factory.mktemp("gradients")
    one_update.save_models(folder)
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]

    @cache
    def launch(config):
        """One launch takes all the cases that this session asks of the config."""
        cases = [each["case"] for each in selected if each["config"] == config]
        accelerate_launch(*under(config), Path(one_update.__file__), folder, folder / config, *cases)

    @cache
    def alone(case):
        one_update.take_updates(folder, folder / "alone", [case])
        return folder / "alone" / case

    def distance(config, case):
        launch(config)
        one, two = weights(alone(case)), weights(folder / config / case)
        assert one.keys() == two.keys()
        start = weights(folder / "policy") | {
            f"critic.body.{name[6:]}": w for name, w in weights(folder / "reference").items()
        }
        start |= torch.load(alone(case) / "start.pt")
        distances = []
        for part in {name.partition(".")[0] if name.startswith(("critic", "sprm")) else "" for name in one}:
            names = [n for n in one if n.startswith(part) and (part or not n.startswith(("critic", "sprm")))]
            moved, apart = (torch.cat([(one[n] - other[n]).flatten() for n in names]).norm() for other in (start, two))
            assert moved > 1e-3 * one_update.RATE
            distances.append(float(apart / moved))
        return max(distances)

    return distance


@pytest.mark.parametrize(("config", "case"), parameters(pairs(QUICK, SLOW, MATRIX)))
def test_two_ranks_with_uneven_work_take_the_gradient_of_one_process(compare, config, case, record_property):
    record_property("distance", distance := compare(config, case))
    assert distance < 1e-5


@pytest.mark.parametrize(("config", "case"), parameters((config, PLANTED) for config in QUICK | SLOW | MATRIX))
def test_a_planted_world_size_error_is_seen(compare, config, case):
    assert compare(config, case) == pytest.approx(1, abs=1e-4)
