"""Stands in for vLLM, which cannot run here, behind TRL's real client and weight sync.

It speaks the routes and takes the arguments that vLLM 0.30 does, and refuses what its source refuses.
Weights arrive by a call, and not over NCCL.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from loopback import stand_in
from tiny import byte_tokenizer, causal_model
from trl.generation import vllm_client, vllm_generation

from rlprm.models.loading import unsharded

PARAMETERS = {"n", "repetition_penalty", "temperature", "top_p", "top_k", "min_p", "max_tokens", "logprobs"}
PARAMETERS |= {"stop", "stop_token_ids"}


class Engine:
    """`script(prompt)` gives the text to write. Its log-probabilities are from the weights that it was last sent."""

    def __init__(self, script, offset=0.0, context=2048):
        self.script, self.offset, self.max_model_len = script, offset, context
        with unsharded():
            self.model, self.tokenizer = causal_model(initializer_range=0.01), byte_tokenizer()
        self.calls, self.syncs = [], 0

    def load_weights(self, pairs):
        for name, weight in pairs:
            self.model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        self.syncs += 1

    @torch.no_grad()
    def complete(self, prompts, parameters):
        assert parameters.keys() == PARAMETERS and parameters["n"] == 1
        self.calls.append((prompts, parameters))
        for prompt in prompts:
            ids = []
            for token in self.tokenizer.encode(self.script(self.tokenizer.decode(prompt)))[: parameters["max_tokens"]]:
                ids.append(token)
                if token in parameters["stop_token_ids"] or self.tokenizer.decode(ids).endswith(
                    tuple(parameters["stop"])
                ):
                    break
            logits = self.model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
            logprobs = (logits / (parameters["temperature"] or 1)).log_softmax(-1)[range(len(ids)), ids]
            yield prompt, ids, (logprobs + self.offset).tolist()

    def answer(self, path, body, _):
        if path == "/reset_prefix_cache":
            self.reset_prefix_cache()
        if path != "/v1/completions":
            model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
            model["max_model_len"] = self.max_model_len
            return 200, {"data": [{"id": "policy"}], "vllm_config": {"model_config": model}}
        assert body.pop("model") == "policy" and body.pop("return_token_ids") and body.pop("return_tokens_as_token_ids")
        if len(body["prompt"]) > 1024 or len(body["stop"]) > 4:
            return 400, {"error": "too many prompts or stop strings"}
        if max(map(len, body["prompt"])) + body["max_tokens"] > self.max_model_len:
            return 400, {"error": "beyond the context length"}
        choices = []
        for prompt, ids, logprobs in self.complete(body.pop("prompt"), body):
            by_token = {"tokens": [f"token_id:{token}" for token in ids], "token_logprobs": logprobs}
            by_token["top_logprobs"] = [None] * len(ids)
            choices.append({"prompt_token_ids": prompt, "token_ids": ids, "logprobs": by_token})
        return 200, {"choices": choices}

    def generate(self, prompts, sampling_params, use_tqdm):
        outputs = []
        for prompt, ids, logprobs in self.complete([each["prompt_token_ids"] for each in prompts], sampling_params):
            by_token = [{t: SimpleNamespace(rank=1, logprob=value)} for t, value in zip(ids, logprobs, strict=True)]
            outputs.append(
                SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=by_token)])
            )
        return outputs

    llm_engine = model_config = model_executor = driver_worker = property(lambda self: self)
    model_runner = property(lambda self: SimpleNamespace(model=self))


@contextmanager
def as_vllm(engine, mode):
    """Yields the trainer's arguments."""
    with ExitStack() as patches:
        url = patches.enter_context(stand_in(engine.answer))
        for owner, name, value in [
            (vllm_client, "is_vllm_available", lambda **_: True),
            (vllm_generation, "is_vllm_available", lambda **_: True),
            (vllm_generation, "LLM", lambda **_: engine),
            (vllm_generation, "SamplingParams", dict),
            (vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None),
            (vllm_client.VLLMClient, "update_named_params", lambda _, __, weights: engine.load_weights(weights)),
        ]:
            patches.enter_context(patch.object(owner, name, value, create=True))
        patches.enter_context(patch.dict("os.environ"))  # colocation sets RANK and its like
        yield {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": url}
