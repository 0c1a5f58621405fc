from importlib.resources import files

import pytest
from tiny import CHAT_TEMPLATE, byte_tokenizer, causal_model, problem
from tokenizers.processors import TemplateProcessing

from rlprm.errors import UserError
from rlprm.rollout.prompts import Prompter

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
GEMMA = files("trl").joinpath("chat_templates/gemma.jinja").read_text()
DROPS_SYSTEM = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def prompter_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<|start|>"
    return Prompter(tokenizer, "Be brief.")


@pytest.mark.parametrize("asked", [problem("Why?"), problem(prompt=[SYSTEM, USER])])
@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (CHAT_TEMPLATE, [SYSTEM, USER]),
        (GEMMA, [{"role": "user", "content": "Be brief.\n\nWhy?"}]),
        (DROPS_SYSTEM, [{"role": "user", "content": "Be brief.\n\nWhy?"}]),
    ],
    ids=["taken", "refused", "dropped"],
)
def test_the_instruction_moves_only_where_a_template_has_no_system_turn(template, messages, asked):
    prompter = prompter_with(template)
    expected = prompter.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert [*prompter.encode_problem(asked)] == expected


def test_a_conversation_that_the_template_refuses_is_named_beforehand():
    problems = [*(problem(prompt=[USER | {"content": "x" * 99}]) for _ in range(40)), problem("odd", prompt=[USER] * 2)]
    with pytest.raises(UserError, match=r"'odd'.* roles user, user .*must alternate"):
        prompter_with(GEMMA).check_lengths(problems, causal_model().config, 8)


def test_a_text_prompt_has_one_start_token():
    prompter = prompter_with(None)
    start = ("<|start|>", prompter.tokenizer.bos_token_id)
    prompter.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[start])
    for text in ("Why?", "<|start|>Why?"):
        assert prompter.tokenizer.decode(prompter.encode(text)) == "<|start|>Why?"


def test_a_begun_reply_is_continued():
    prompter = prompter_with(CHAT_TEMPLATE)
    ids = prompter.encode([SYSTEM, USER, {"role": "assistant", "content": "Because "}])
    assert ids == prompter.encode([SYSTEM, USER]) + prompter.encode_text("Because ")


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    prompter = prompter_with(files("trl").joinpath("chat_templates/llama3_2.jinja").read_text())
    assert "Today Date: 26 Jul 2024" in prompter.tokenizer.decode(prompter.encode_problem(problem()))
