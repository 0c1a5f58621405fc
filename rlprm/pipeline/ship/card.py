"""An exported policy's card: where it came from, as a model-risk review asks, and a snippet that runs it."""

from pathlib import Path
from pprint import pformat

from rlprm.config.recipe import algorithm, saved_recipe
from rlprm.pipeline.train.logbook import LIMITS, card_facts
from rlprm.pipeline.train.provenance import base_of
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.toolbox import Equations
from rlprm.runs.folder import RunFolder, write_card

_UNKNOWN = "not recorded by this run"
_PLACE = "QUESTION GOES HERE"
_OPENING = '''from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # this folder
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


def prompt_for(question):
    """Any context goes first, and a blank line after it."""
{prompt}
'''
_PLAIN = """

def answer(question):
    inputs = prompt_for(question)
    return tokenizer.decode(model.generate(inputs)[0, inputs.size(1) :], skip_special_tokens=True)
"""
_CALCULATING = r'''

def answer(question):
    """The policy writes "6 * 7 =", and is told the result. rlprm's own calculator reads more notations."""
    ids = prompt_for(question)
    start = ids.size(1)
    for _ in range({turns} + 1):
        turn = ids.size(1)
        ids = model.generate(ids, stopping_criteria=[lambda new, _: bool(calculation(new[0, turn:]))])
        if not (expression := calculation(ids[0, turn:])):
            break
        try:
            value = eval(expression, {{"__builtins__": {{}}}})  # it holds only digits, brackets and + - * /
            places = max(5, 3 - math.floor(math.log10(abs(value or 1))))
            result = f"{{value:.{{places}}f}}".rstrip("0").rstrip(".")
        except (ArithmeticError, SyntaxError, TypeError):
            result = "error: the result is undefined"
        reply = tokenizer(f" {{result}}\n", add_special_tokens=False, return_tensors="pt").input_ids
        ids = torch.cat([ids, reply], dim=1)
    return tokenizer.decode(ids[0, start:], skip_special_tokens=True)


def calculation(ids):
    found = re.search(r"(?:^|[\n=:])\s*([-(\d.][-+*/()\d. ]*)=\Z", tokenizer.decode(ids))
    return found[1] if found and "**" not in found[1] and re.search(r"[\d)] *[-+*/]", found[1]) else None
'''
_CLOSING = """

print(answer("What is 6 * 7?"))"""
_ANSWERING = (
    "`rlprm answer FOLDER questions.csv` and `rlprm serve FOLDER` also shorten contexts, run tools and score steps as "
    "in training, from the settings in rlprm.yaml. They run any Python code that those name."
)


def write_export_card(folder: Path, run: RunFolder, weights: str, chains: Chains, has_prm: bool) -> None:
    """`weights` is the name of the run's folder that was exported."""
    recipe, summary = saved_recipe(run.recipe), run.summary() if run.is_finished else {}
    files, splits = summary.get("data_files"), summary.get("data_digests")
    facts = {
        "Base model's revision": summary.get("base_model", {}).get("revision") or _UNKNOWN,
        **card_facts(recipe, summary, weights),
        "Tools": "yes; see rlprm.yaml" if recipe.tools or recipe.environment else None,
        **{f"SHA-256 of {name}": digest for name, digest in (files or {}).items()},
        "Digests of the problems as read": "; ".join(map(" ".join, splits.items())) if splits else _UNKNOWN,
        "Trained with": ", ".join(map(" ".join, summary.get("versions", {}).items())),
        "PRM": has_prm and "see rlprm.yaml. Any knowledge base is in this folder, so check it before you share this",
    }
    method = "RLAG" if recipe.rlag else algorithm(recipe).upper()
    limits = f"{LIMITS}\n\n{_ANSWERING}"
    write_card(folder, f"A policy trained by {method}", base_of(recipe.model), facts, snippet(chains), limits)


def snippet(chains: Chains) -> str:
    """It needs only transformers."""
    toolbox, opening = chains.prompter.toolbox, _OPENING.format(prompt=_prompt_code(chains.prompter))
    if toolbox and isinstance(toolbox.dialect, Equations):
        calculating = _CALCULATING.format(turns=toolbox.settings.max_turns)
        return f"import math\nimport re\n\nimport torch\n{opening}{calculating}{_CLOSING}"
    unanswered = "\n\n# The policy calls tools, and nothing here answers them: `rlprm answer` does."
    return opening + _PLAIN + _CLOSING + unanswered * bool(toolbox or chains.prompter.environments)


def _prompt_code(prompter: Prompter) -> str:
    prompt = prompter.plain(_PLACE)
    if isinstance(prompt, str):
        return f'    return tokenizer({_around(prompt)}, return_tensors="pt").input_ids'
    *earlier, last = prompter.with_system_shown(prompt)
    messages = [*map(repr, earlier), f"{{'role': 'user', 'content': {_around(last['content'])}}}"]
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": False} | prompter.template_options
    lines = ["messages = [", *(f"    {each}," for each in messages), "]"]
    lines += [f"options = {pformat(options, width=10**6, sort_dicts=False)}"]
    return "\n".join(f"    {line}" for line in [*lines, "return tokenizer.apply_chat_template(messages, **options)"])


def _around(text: str) -> str:
    """An expression for the text, with the question in its place."""
    before, _, after = text.rpartition(_PLACE)
    return " + ".join(filter(None, [before and repr(before), "question", after and repr(after)]))
