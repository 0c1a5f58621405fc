"""Multiple-choice questions on what a knowledge base defines."""

from collections.abc import Sequence
from random import Random

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import term_of
from rlprm.types import Passage, Problem, Query, Reference, Split

_LETTERS = "ABCD"
_WORDINGS = {"train": "How is {} defined?", "validation": "What does {} mean?", "eval": "Give the definition of {}."}


def quiz(passages: Sequence[Passage], split: Split) -> list[Problem]:
    """A question for each passage that starts "Term = ..." or "Term: ...". The options are first sentences.

    Every split asks about every term, in its own wording and beside its own wrong options.
    """
    entries = {}
    for passage in passages:
        if term := term_of(passage.text):
            sign, definition = (rest := passage.text.lstrip()[len(term) :].lstrip())[0], rest[1:].partition(". ")[0]
            entries[passage.id] = term, sign, definition.strip().removesuffix(".")
    everything = sorted({definition for _, _, definition in entries.values()})
    if len(everything) < len(_LETTERS):
        raise UserError(f'A quiz needs {len(_LETTERS)} passages that start "Term = ..." or "Term: ...". Add some.')
    # Formulas stand beside formulas, and prose beside prose, where there are enough.
    alike = {sign: sorted({text for _, own, text in entries.values() if own == sign}) for sign in "=:"}
    rng, problems = Random(split), []
    for name, (term, sign, definition) in entries.items():
        drawn = rng.sample(alike[sign] if len(alike[sign]) >= len(_LETTERS) else everything, len(_LETTERS))
        options = [text for text in drawn if text != definition][: len(_LETTERS) - 1]
        options.insert(place := rng.randrange(len(_LETTERS)), definition)
        query = Query(_WORDINGS[split].format(term), options=dict(zip(_LETTERS, options, strict=True)))
        problems.append(Problem(f"{split}-{name}", query, Reference(_LETTERS[place])))
    return rng.sample(problems, len(problems))
