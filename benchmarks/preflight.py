"""The checks of launch/gpu_check.sh, on random weights of a real shape. It exits with 1 if one fails."""

import argparse
import json
import os
import subprocess
import sys
import traceback
from contextlib import nullcontext
from functools import cached_property
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from rlprm.config.resolve import read_recipe
from rlprm.files.text import BUNDLED
from rlprm.models import attention, cache, graphs, packing
from rlprm.models.loading import bf16_is_fast, config_of
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.pipeline.train.memory import Parallelism
from rlprm.pipeline.train.rl import prepare
from rlprm.rollout.backend import Request, Sampling, local_backend
from rlprm.runs.folder import METRICS, ROLLOUTS, RunFolder

GPUS = torch.cuda.device_count()
SHAPE = "Qwen/Qwen2.5-1.5B-Instruct" if GPUS else "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKS = ("packing", "decoding", "families", "zero3", "labelling", "memory", "vllm", "step")
REWARD = "def variety(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


class SkippedError(Exception):
    pass


def needs(condition, reason):
    if not condition:
        raise SkippedError(reason)


class Preflight:
    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def model(self):
        """Its tokenizer has a made-up word for each id."""
        config, folder = config_of(SHAPE), self.folder / "model"
        config.update({"max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": 0})
        torch.manual_seed(0)
        with torch.device("cuda" if GPUS else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words = ("\u0120" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
        vocabulary = ["<end>", "<unk>", *islice(words, config.vocab_size - 2)]
        core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", unk_token="<unk>").save_pretrained(folder)
        return str(folder)

    def packing(self):
        """Each kernel's packed pass may be twice as far from float32 as a plain pass in bf16 is."""
        torch.manual_seed(0)
        prompt = torch.randint(2, 9000, (320 if GPUS else 64,)).tolist()
        completions = torch.randint(2, 9000, (4, 160 if GPUS else 16)).tolist()
        completions[1][:8] = completions[0][:8]
        exact = self._pass(prompt, completions, torch.float32, packed=False)

        def errors(packed):
            found = self._pass(prompt, completions, torch.bfloat16, packed)
            return [float((own - true).norm() / true.norm()) for own, true in zip(found, exact, strict=True)]

        plain, kernels = errors(packed=False), attention._ANY_SHAPE_KERNELS
        lines = [f"plain: log-probabilities off by {plain[0]:.1e}, gradient by {plain[1]:.1e}"]
        # Flash attention takes no mask, so the blocks that have one fall to the next kernel.
        choices = {each.name: patch.object(attention, "_ANY_SHAPE_KERNELS", [each, kernels[-1]]) for each in kernels}
        choices |= {"FLEX_ATTENTION": patch.object(packing, "FLEX_TOKENS", 0)} if graphs.is_wanted() else {}
        for name, chosen in choices.items() if GPUS else [("CPU", nullcontext())]:
            with chosen:
                own = errors(packed=True)
            lines.append(f"packed, {name}: {own[0]:.1e} and {own[1]:.1e}")
            assert all(error <= 2 * usual for error, usual in zip(own, plain, strict=True)), "; ".join(lines)
        return "; ".join(lines) + ("" if GPUS else "; the GPU's kernels are skipped")

    def _pass(self, prompt, completions, dtype, packed):
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype).to("cuda" if GPUS else "cpu")
        watched = model.requires_grad_(False).model.layers[0].self_attn.v_proj.weight.requires_grad_()
        if packed:
            attention.enable_sharing(model)
            rows = PackedRows([prompt] * len(completions), completions, len(completions[0]), model.device)
            logprobs, _ = packed_logprobs(model, rows)
        else:
            ids = torch.tensor([[*prompt, *each] for each in completions], device=model.device)
            distributions = model(ids).logits[:, len(prompt) - 1 : -1].float().log_softmax(-1)
            logprobs = distributions.gather(2, ids[:, len(prompt) :, None])[..., 0]
        logprobs.mean().backward()
        return logprobs.detach(), watched.grad.float()

    def decoding(self):
        """What a CUDA graph samples from may be twice as far from float32 as what an eager pass samples from."""
        needs(GPUS and graphs.is_wanted(), "it needs a GPU and RLPRM_FAST_GPU=1")
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.bfloat16).cuda()
        attention.enable_sharing(model)
        exact = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).cuda()
        requests = [Request(tuple(range(2, 100 + 50 * (n % 3))), (n,), spent=n) for n in range(12)]

        def error(recorded):
            with patch.object(cache, "can_record", lambda _: recorded), local_backend(model) as backend:
                found, gaps = backend.extend(requests, Sampling(32, ())), []
                for request, own in zip(requests, found, strict=True):
                    logits = exact(torch.tensor([[*request.prefix, *own.ids[:-1]]]).cuda()).logits[0, -len(own.ids) :]
                    true = logits.log_softmax(-1)[range(len(own.ids)), own.ids].cpu()
                    gaps.append(torch.tensor(own.probabilities).log() - true)
            return float(torch.cat(gaps).abs().mean())

        eager, recorded = error(False), error(True)
        report = f"sampled log-probabilities are off by {eager:.1e}, and with a CUDA graph by {recorded:.1e}"
        assert recorded <= 2 * eager, report
        return report

    def families(self):
        """The tests' tiny models, but for Granite, whose chat template is on the hub."""
        script = "import families, sys; families.check(sys.argv[1], sys.argv[2:])"
        names = ["llama3", "qwen2.5", "qwen3", "gemma2", "gemma3", "mistral", "phi", "moe"]
        _run("-c", script, self.folder / "families", *names, CUDA_VISIBLE_DEVICES=_first_gpu())
        return f"{', '.join(names)} each took an update with steps, trees and a tool"

    def labelling(self):
        needs(GPUS != 1, "it needs two GPUs")
        flags = ["fin_grpo", "--model", self.model, "--warm_start", "null", "--method", "outcome", "--problems", 4]
        flags += ["--samples", 48, "--trainer.max_completion_length", 32 if GPUS else 2]
        files = [self.folder / f"labels-{ranks}.jsonl" for ranks in (1, 2)]
        _run("-m", "rlprm", "prm", "label", *flags, "--out", files[0])
        _run(*_launcher("ddp", 2), "-m", "rlprm", "prm", "label", *flags, "--out", files[1])
        assert files[0].read_bytes() == files[1].read_bytes(), "two ranks wrote other labels than one"
        return "two ranks wrote the same labels as one"

    def zero3(self):
        """Both draw from the same seeds. Rounding can part them later, so first tokens are compared."""
        needs(find_spec("deepspeed"), "DeepSpeed is not installed")
        ranks = 1 if GPUS == 1 else 2
        sharded = self._train("zero3", ranks, "--trainer.gradient_accumulation_steps", 2 // ranks)
        rollouts = [[row for row in folder.read(ROLLOUTS) if row["update"] == 1] for folder in (self._alone, sharded)]
        firsts = [[row["steps"][0]["text"].split()[0] for row in rows] for rows in rollouts]
        same = sum(one == other for one, other in zip(*firsts, strict=True))
        entropies = [next(iter(folder.read(METRICS)))["entropy"] for folder in (self._alone, sharded)]
        report = f"{ranks} rank(s): {same} of {len(firsts[0])} first tokens as in one process; entropies {entropies}"
        assert 2 * same >= len(firsts[0]) and abs(entropies[0] - entropies[1]) < 0.02, report
        return report

    def memory(self):
        needs(GPUS, "there is no GPU")
        measured = json.loads((self._alone.path / "summary.json").read_text())["peak_gpu_bytes"]
        with patch.dict("os.environ", ACCELERATE_TORCH_DEVICE="cuda:0"), patch("torch.cuda.device_count", lambda: 1):
            estimate = prepare(*read_recipe(str(self._alone.recipe), {})).memory(Parallelism(1, None, True)).tensors
        report = f"estimated {estimate / 1e9:.1f} GB of tensors, and measured {measured / 1e9:.1f}"
        assert 0.8 * measured < estimate < 2 * measured, report
        return report

    def vllm(self):
        """After an update, so the weights have been sent twice."""
        needs(GPUS and find_spec("vllm"), "it needs a GPU and vLLM")
        *_, last = self._train("single", 1, "--trainer.use_vllm", "true", name="vllm").read(METRICS)
        gap = last["sampling/sampling_logp_difference/mean"]
        assert gap < 0.05, f"its log-probabilities are {gap} from the trainer's"
        return f"colocated; its log-probabilities are {gap:.1e} from the trainer's. Server mode is not checked"

    def step(self):
        flags = ["--model", self.model, "--workload", "report", "--stock", "sdpa:8", "--steps", 3 if GPUS else 1]
        result = json.loads(_run(Path(__file__).with_name("step.py"), "--json", *flags))
        return f"{result['ratio']:.1f} times as fast as TRL, which takes {result['stock']['step']} s"

    @cached_property
    def _alone(self):
        return self._train("single", 1)

    def _train(self, config, ranks, *flags, name=None):
        (self.folder / "variety.py").write_text(REWARD)
        trainer = {"max_steps": 2, "gradient_accumulation_steps": 2, "max_completion_length": 256 if GPUS else 4}
        trainer |= {"learning_rate": 1e-3, "report_to": "none", "save_strategy": "no", "bf16": bf16_is_fast()}
        recipe = {"model": self.model, "data": {"train": {"source": "finance", "size": 8}}, "trainer": trainer}
        (file := self.folder / "recipe.yaml").write_text(json.dumps(recipe | {"rewards": ["variety.py:variety"]}))
        output = self.folder / (name or config)
        _run(*_launcher(config, ranks), "-m", "rlprm", file, "--output_dir", output, *flags)
        return RunFolder(output)


def _first_gpu():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def _launcher(config, ranks):
    options = ["--config_file", BUNDLED / "launch" / f"{config}.yaml", "--num_processes", ranks]
    return [
        "-m",
        "accelerate.commands.launch",
        *options,
        *["--gpu_ids", _first_gpu()] * (config == "single" and GPUS > 1),
    ]


def _run(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    names, failed = parser.parse_args().only, False
    print(f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "No GPU", f"with the shape of {SHAPE}", flush=True)
    with TemporaryDirectory() as folder:
        preflight = Preflight(Path(folder))
        for name in names:
            try:
                outcome = f"passed: {getattr(preflight, name)()}"
            except SkippedError as reason:
                outcome = f"skipped: {reason}"
            except Exception:
                outcome, failed = f"FAILED:\n{traceback.format_exc()}", True
            print(f"{name:8} {outcome}", flush=True)
            torch.cuda.empty_cache()
    sys.exit(failed)


if __name__ == "__main__":
    main()
