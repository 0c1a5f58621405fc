"""A PRM for arithmetic on reports that needs no language model: a forest of decision trees over steps' features."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from rlprm.errors import UserError
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.features import Features, step_features
from rlprm.scorers.saved import Calibration, SavedPrm
from rlprm.settings import Settings
from rlprm.types import Trace, Verdict

_WEIGHTS, _FEATURES = "forest.safetensors", "features.json"


class ForestSettings(Settings):
    with_context: bool = True


class Trees(NamedTuple):
    """scikit-learn's trees as plain arrays, since it can only save them by pickling. All but `roots` are (nodes,)."""

    roots: np.ndarray
    children: np.ndarray
    """(nodes, 2). A leaf is its own child."""
    feature: np.ndarray
    threshold: np.ndarray
    share_right: np.ndarray

    @classmethod
    def of(cls, forest: Any) -> Self:
        trees = [each.tree_ for each in forest.estimators_]
        sizes = [tree.node_count for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        own = np.concatenate([np.stack([tree.children_left, tree.children_right], axis=1) for tree in trees])
        return cls(
            roots,
            np.where(own < 0, np.arange(len(own))[:, None], own + np.repeat(roots, sizes)[:, None]),
            np.concatenate([tree.feature.clip(min=0) for tree in trees]),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate([tree.value[:, 0, 0] for tree in trees]),
        )

    def predict(self, table: np.ndarray) -> np.ndarray:
        """From (steps, features) to (steps,)."""
        nodes, rows = np.tile(self.roots, (len(table), 1)), np.arange(len(table))[:, None]
        while True:
            below = self.children[nodes, (table[rows, self.feature[nodes]] > self.threshold[nodes]).astype(int)]
            if np.array_equal(below, nodes):
                return self.share_right[nodes].mean(axis=1)
            nodes = below


def feature_table(steps: Sequence[Features], names: Sequence[str]) -> np.ndarray:
    rows = [[own.get(name, 0) for name in names] for own in steps]
    return np.array(rows, np.float32).reshape(len(steps), len(names))


@dataclass
class ForestPRM:
    kind: ClassVar[str] = "forest"

    trees: Trees
    names: list[str]
    settings: ForestSettings
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def from_saved(cls, saved: SavedPrm, knowledge: str | None) -> Self:
        if knowledge:
            raise UserError(f"{saved.folder} holds a forest, which reads no knowledge base. Leave `knowledge` out.")
        trees, names = Trees(**load_file(saved.folder / _WEIGHTS)), json.loads((saved.folder / _FEATURES).read_bytes())
        return cls(trees, names, saved.settings_as(ForestSettings), saved.calibration)

    def save(self, folder: Path) -> None:
        SavedPrm(folder, self.kind, self.settings.model_dump(), self.calibration).write()
        save_file(self.trees._asdict(), folder / _WEIGHTS)
        (folder / _FEATURES).write_text(json.dumps(self.names, indent=0) + "\n")

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        """The evidence says in words where it found each operand."""
        with_context = self.settings.with_context
        steps = [own for trace in traces for own in step_features(trace, with_context)]
        scores = map(self.calibration, self.trees.predict(feature_table(steps, self.names)).tolist())
        retriever = Retriever((), EvidenceSettings(report=0, operands=with_context, calculator=True))
        return [Verdict(tuple(islice(scores, len(each.steps))), tuple(retriever.for_steps(each))) for each in traces]
