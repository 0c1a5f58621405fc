"""Tiny random models, and hand-made rollouts."""

from string import digits
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BertConfig,
    BertModel,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

from rlprm.rollout.backend import Continuation
from rlprm.types import Group, Problem, Query, Reference, Rollout, Step

END = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# What sets each family apart, at values that show in a tiny model.
_PECULIARITIES = {
    "gemma2": _ALTERNATING
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 6},
    "gemma3": _ALTERNATING | {"query_pre_attn_scalar": 6},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 6, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "mistral": {"sliding_window": 5},
    "phi3": {"sliding_window": 6},
    "qwen3": _ALTERNATING | {"use_sliding_window": True},
}
DYNAMIC_POSITIONS = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
"""A model with these cannot share prefixes."""
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}


def byte_tokenizer():
    """A token for each byte, so that any character beyond ASCII spans several; and "A:" as an optional merge."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocabulary |= {"<|end|>": END, "<|start|>": 257, "<|pad|>": 258, "A:": 259}
    core = Tokenizer(models.BPE(vocabulary, [("A", ":")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|start|>", "<|pad|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>", chat_template=CHAT_TEMPLATE
    )


def causal_model(architecture="llama", vocab_size=260, initializer_range=0.2, **overrides):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
    if architecture == "gpt2":
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    if architecture == "gpt_neox":
        del sizes["num_key_value_heads"]
    ids = {"bos_token_id": None, "eos_token_id": min(END, vocab_size - 1), "pad_token_id": None}
    # Large weights, or attention would be near uniform and a wrong mask would barely show.
    settings = sizes | ids | {"vocab_size": vocab_size, "initializer_range": initializer_range}
    settings |= _PECULIARITIES.get(architecture, {}) | overrides
    if architecture == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 1, **ids}
    config = AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def save_policy(folder):
    """A policy that ends a line or its turn every few tokens, so that rollouts have steps and ragged lengths."""
    model, tokenizer = causal_model(), byte_tokenizer()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 30.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[tokenizer.encode("\n")[0], 0] = 0.8
        model.lm_head.weight[END, 0] = 0.6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_guessing_policy(folder, next_tokens=None):
    """A policy that is sometimes right: it writes any number of lines of "x=y", then answers with a random digit."""
    model, tokenizer = causal_model(), byte_tokenizer()
    guessing = {"\n": ["x", "A:"], "x": ["="], "=": ["y"], "y": ["\n"], "A:": [" "], " ": [*digits]}
    next_tokens = next_tokens or guessing | {digit: ["<|end|>"] for digit in digits}
    with torch.no_grad():
        model.lm_head.weight.zero_()
        # Each token has a dimension of its own, which outweighs all that the layers add.
        for dimension, (token, choices) in enumerate(next_tokens.items()):
            model.model.embed_tokens.weight[tokenizer.encode(token), dimension] = 1000.0
            model.lm_head.weight[[tokenizer.encode(choice)[0] for choice in choices], dimension] = 3.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_encoder(folder):
    symbols = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *symbols, *(f"##{symbol}" for symbol in symbols)]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)).save_pretrained(folder)
    return str(folder)


def continuation(ids):
    return Continuation(list(ids), finish="end" if ids[-1] == END else "length")


def scripted_backend(tokenizer, *scripts):
    """Rollout number n writes the turns of `scripts[n]`, as far as the stop condition and the limit let it."""

    def follow(request, sampling):
        _, number, turn = (*request.seed, 0)[:3]
        written = Continuation()
        for token in tokenizer.encode(scripts[number][turn])[: sampling.max_tokens - request.spent]:
            written.ids.append(token)
            if token in sampling.end_tokens or (sampling.stop and sampling.stop(written.ids)):
                written.finish = "end" if token in sampling.end_tokens else "stop"
                break
        return written

    return SimpleNamespace(extend=lambda requests, sampling: [follow(request, sampling) for request in requests])


def problem(question="What is 1 + 2?", answer="3", **columns):
    return Problem(question, Query(question), Reference(answer), columns)


def rollout(*lines, truncated=False):
    """Two tokens a step."""
    steps = [Step((index + 1, index + 2), f"{line}\n") for index, line in enumerate(lines)]
    if truncated:
        steps[-1] = Step(steps[-1].ids, lines[-1], "partial")
    return Rollout(tuple(steps), "".join(step.text for step in steps), truncated)


def group(*rollouts, asked=None):
    return Group(asked or problem(), "What is 1 + 2?", (5, 6, 7), rollouts)
