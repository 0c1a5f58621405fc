"""The credit benchmark's toy tasks, their step scorer, and the small policies that are trained from scratch for them.

A problem such as "cab7" is a chain of look-ups in a fixed table: apply relation c to 7, then a, then b. A solution
has a line for each, "c=12", and then the answer. The policy learns from solutions in which a third of the table's facts
are more often wrong than right, so RL has to find out which steps are to blame for a wrong answer.
"""

from dataclasses import dataclass
from functools import cache
from random import Random

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from toys import SHAPE, pretrain
from transformers import PreTrainedTokenizerFast

import rlprm
from rlprm.runs.storage import cached

VALUES, RELATIONS = range(16), "abcdef"
MISTAKEN_FACTS, MISTAKE_RATE, REPAIR_RATE = 1 / 3, 0.6, 0.25
PRETRAINING = {"updates": 1200, "lines": 192, "learning_rate": 4e-3}

_world = Random(0)
FACTS = {(r, old): new for r in RELATIONS for old, new in enumerate(_world.sample(VALUES, len(VALUES)))}
MISTAKES = {
    key: _world.choice([value for value in VALUES if value != FACTS[key]])
    for key in _world.sample(list(FACTS), round(MISTAKEN_FACTS * len(FACTS)))
}


@dataclass(frozen=True)
class Task:
    """In `chain`, a wrong step spoils the rest. In `repair`, each look-up has a second line that may mend it."""

    kind: str
    steps: int

    @property
    def lines_a_lookup(self):
        return 2 if self.kind == "repair" else 1

    @property
    def tokens(self):
        """In a whole solution."""
        return 2 * self.steps + 3

    def draw(self, rng, mistakes=False):
        """A prompt, a solution and its answer."""
        value, relations = rng.choice(VALUES), rng.choices(RELATIONS, k=self.steps // self.lines_a_lookup)
        prompt, solution = f"{''.join(relations)}{value}\n", ""
        for relation in relations:
            key = relation, value
            is_wrong = mistakes and key in MISTAKES and rng.random() < MISTAKE_RATE
            for _ in range(self.lines_a_lookup):
                value = MISTAKES[key] if is_wrong else FACTS[key]
                solution += f"{relation}={value}\n"
                is_wrong = is_wrong and rng.random() >= REPAIR_RATE
        return prompt, f"{solution}Answer: {value}\n", str(value)

    def problems(self, split, count):
        rng = Random(split)
        return [
            rlprm.Problem(f"{split} {n}", rlprm.Query(prompt), rlprm.Reference(answer), {"prompt": prompt})
            for n, (prompt, _, answer) in enumerate(self.draw(rng) for _ in range(count))
        ]

    def judge(self, prompt, steps):
        """For each step, what it claims and whether that follows from the step before. A malformed one claims None."""
        relations, value = prompt.rstrip("0123456789\n"), prompt.strip(f"{RELATIONS}\n")
        for index, step in enumerate(steps):
            lookup, line = divmod(index, self.lines_a_lookup)
            if lookup >= len(relations):
                yield None, index == self.steps and step == f"Answer: {value}"
                continue
            relation, _, written = step.partition("=")
            is_formed = relation == relations[lookup] and value.isdigit() and written.isdigit()
            claim = (relation, value, written) if is_formed else None
            yield claim, is_formed and FACTS.get((relation, int(value))) == int(written)
            value = written if line == self.lines_a_lookup - 1 else value

    def policy(self):
        """Its folder. It is trained once, in under a minute."""
        return str(cached("toy-policy", [repr(self), repr(MISTAKES.values()), PRETRAINING, SHAPE], self._pretrain))

    def _pretrain(self, folder):
        words, rng, (updates, lines, rate) = tokenizer(), Random("pretraining"), PRETRAINING.values()

        def draw_batch():
            drawn = [self.draw(rng, mistakes=True) for _ in range(max(16, lines // self.steps))]
            ids = words([f"{prompt}{solution}<end>" for prompt, solution, _ in drawn], return_tensors="pt").input_ids
            labels = ids.clone()
            labels[:, : -self.tokens] = -100
            return ids, labels

        pretrain(folder, words, draw_batch, updates, rate)


@dataclass(frozen=True)
class Scorer:
    """Wrong about a share of all claims, and about the same ones every time, so that a policy can exploit it."""

    task: Task
    error: float
    seed: int

    def score(self, traces):
        verdicts = (self.task.judge(trace.query.question, trace.steps) for trace in traces)
        return [rlprm.Verdict(tuple(0.9 if right != self._errs(c) else 0.1 for c, right in own)) for own in verdicts]

    def _errs(self, claim):
        return claim is not None and _draw(self.seed, claim) < self.error


@cache
def _draw(seed, claim):
    return Random(f"{seed} {claim}").random()


def tokenizer():
    words = ["<pad>", "<end>", "Answer: ", *RELATIONS, *(f"{r}=" for r in RELATIONS), *(f"{v}\n" for v in VALUES)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"Answer: |[a-z]=?|\d+\n"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
