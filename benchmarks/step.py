"""Times a training step of rlprm beside an unmodified `trl.GRPOTrainer`. Run nothing else meanwhile.

Each trainer lives in its own process, so that peak memory is its own, and they take turns step by step.
"""

import argparse
import json
import multiprocessing
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from statistics import median

with redirect_stdout(sys.stderr):  # transformers prints a notice as it is imported
    import torch
    from step_worker import Entry, Shape, now, work

    from rlprm.models import linears
    from rlprm.models.loading import bf16_is_fast

WORKLOADS = {"report": Shape(320, 64, 8), "filing": Shape(1024, 64, 8), "maths": Shape(64, 256, 8)}
WORKLOADS |= {"tree": Shape(320, 64, 8, tree=True), "tools": Shape(320, 72, 8, turns=3)}
ON_REQUEST = {"long_prompt": Shape(3200, 64, 8), "big_group": Shape(320, 64, 64), "quickstart": None}
ON_REQUEST["batch"] = Shape(512, 256, 8, groups=8)
PHASES = ("sampling", "scoring", "update", "step")


class Contestant:
    def __init__(self, entry):
        self.entry = entry
        self.pipe, far_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=work, args=(entry, far_end), daemon=True)
        self.process.start()
        far_end.close()
        self.weights, _ = self.pipe.recv(), self.pipe.recv()
        self.first = self.step()  # the first one also compiles kernels and allocates the optimiser's state

    def step(self, cpu_kernels=True):
        self.pipe.send(cpu_kernels)
        cost, _ = self.pipe.recv(), self.pipe.recv()
        return cost

    def close(self):
        self.process.kill()
        self.process.join()


def stock_entry(entry, setting):
    attention, _, micro_batch = setting.partition(":")
    return replace(entry, stock=True, attention=attention, micro_batch=int(micro_batch))


def first_step_seconds(entry):
    trial = Contestant(entry)
    trial.close()
    print(f"TRL with {entry.attention}:{entry.micro_batch}: {trial.first['step']:.1f} s", file=sys.stderr)
    return trial.first["step"]


def product_rate(bf16):
    """Operations a second in a large matrix product, with the fastest kernel at hand."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.Sequential(torch.nn.Linear(2048, 2048)).to(device, torch.bfloat16 if bf16 else torch.float32)
    inputs = torch.randn_like(layer[0].weight)
    seconds = []
    with torch.no_grad(), linears.fast_inference(layer):
        for _ in range(20):
            start = now()
            layer(inputs)
            seconds.append(now() - start)
    return 2 * 2048**3 / min(seconds)


def needed_operations(shape, distinct_tokens, weights, lora):
    """In linear layers, with each distinct token computed once: a pass to sample, and two or three to update."""
    forward = 2 * (
        weights["body"] * (shape.prompt * shape.groups + distinct_tokens) + weights["head"] * distinct_tokens
    )
    return forward * (3 if lora else 4)


def measure(name, shape, options):
    bf16 = options.precision == "bf16"
    entry = Entry(False, options.model, shape, bf16, options.weights == "lora", shape.group if shape else 8)
    result = {"name": name, "precision": options.precision, "weights": options.weights}
    turns = {}
    if not options.ours_only:
        best, *others = options.stock
        if others:
            best = min(options.stock, key=lambda setting: first_step_seconds(stock_entry(entry, setting)))
        result["stock_setting"] = best
        turns["stock"] = Contestant(stock_entry(entry, best)), True
    ours = Contestant(entry)
    turns["ours"] = ours, True
    if options.sharing_alone:
        ours.step(cpu_kernels=False)
        turns["sharing_only"] = ours, False

    steps = [{who: turn[0].step(turn[1]) for who, turn in turns.items()} for _ in range(options.steps)]
    for who, (contestant, _) in turns.items():
        contestant.close()
        result[who] = {key: round(median(step[who][key] for step in steps), 2) for key in steps[0][who]}
        result[who]["memory"] = round(steps[-1][who]["memory"], 2)
        result[who]["each_step"] = [round(step[who]["step"], 2) for step in steps]
    if shape:
        assert all(
            cost["tokens"] == shape.length * shape.group * shape.groups for step in steps for cost in step.values()
        )
        rate = product_rate(bf16)
        result["product_gflops"] = round(rate / 1e9)
        needed = needed_operations(shape, result["ours"]["distinct_tokens"], ours.weights, entry.lora)
        result["share_of_product_rate"] = needed / result["ours"]["step"] / rate
    if "stock" in result:
        result["ratio"] = result["stock"]["step"] / result["ours"]["step"]
        result["memory_ratio"] = result["ours"]["memory"] / result["stock"]["memory"]
        result["scoring_share_of_stock_step"] = result["ours"]["scoring"] / result["stock"]["step"]
    if "sharing_only" in result:
        result["sharing_ratio"] = result["stock"]["step"] / result["sharing_only"]["step"]
    return {key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}


def describe(result):
    lines = [f"{result['name']:14}" + "".join(f"{phase + ' s':>12}" for phase in PHASES) + f"{'peak GB':>12}"]
    for who in [key for key, value in result.items() if isinstance(value, dict)]:
        lines.append(f"  {who:12}" + "".join(f"{result[who][key]:12.2f}" for key in (*PHASES, "memory")))
    figures = [f"{key} {value}" for key, value in result.items() if key != "name" and not isinstance(value, dict)]
    return "\n".join([*lines, "  " + ", ".join(figures)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=[*WORKLOADS, *ON_REQUEST])
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each workload")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["float32", "bf16"], default="bf16" if bf16_is_fast() else "float32")
    parser.add_argument("--weights", choices=["lora", "all"], default="lora", help="what is trained")
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each trainer; the median is reported")
    parser.add_argument(
        "--stock",
        nargs="+",
        default=["sdpa:8", "eager:2"],
        metavar="ATTENTION:MICRO_BATCH",
        help="TRL gets the fastest of these",
    )
    parser.add_argument("--ours-only", action="store_true", help="for workloads that TRL would take too long on")
    parser.add_argument("--sharing-alone", action="store_true", help="also time rlprm without its tuning for CPUs")
    options = parser.parse_args()
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for the workers, whose libraries print notices
    for name in options.workload or WORKLOADS:
        result = measure(name, (WORKLOADS | ON_REQUEST)[name], options)
        print(json.dumps(result) if options.json else describe(result), file=results, flush=True)


if __name__ == "__main__":
    main()
