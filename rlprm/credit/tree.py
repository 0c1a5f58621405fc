"""Credit from the rewards at a tree's leaves. Each rule gives an advantage for every step of every leaf's path."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, pstdev
from typing import Literal

from rlprm.credit.base import standardise
from rlprm.credit.forest import Forest, Node
from rlprm.settings import Settings


class TreeGrpo(Settings):
    """Tree-GRPO (arXiv 2509.21240): a leaf's z-score in its own tree plus that among all leaves, on its whole path."""

    rule: Literal["tree_grpo"] = "tree_grpo"

    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]:
        values = standardise(rewards, min_spread=0)
        for tree in set(forest.trees):
            leaves = [leaf for leaf, own in enumerate(forest.trees) if own == tree]
            for leaf, within in zip(leaves, standardise([rewards[leaf] for leaf in leaves], 0), strict=True):
                values[leaf] += within
        return [[value] * len(path) for value, path in zip(values, forest.paths, strict=True)]


class TreeRl(Settings):
    """TreeRL (arXiv 2506.11902): a node's mean reward against its parent's and the root's.

    A node stands in the path of each leaf under it, which dividing by the square root of their number offsets in part.
    """

    rule: Literal["treerl"] = "treerl"

    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]:
        def value(node: Node) -> float:
            return fmean(rewards[leaf] for leaf in node)

        credit = {
            node: (2 * value(node) - value(forest.root) - value(parent)) / sqrt(len(node))
            for parent, nodes in forest.children.items()
            for node in nodes
        }
        return [[credit.get(node, 0.0) for node in path] for path in forest.paths]


class Spo(Settings):
    """SPO-tree (arXiv 2505.23564): a node's value, the mean of its children's, against its siblings'.

    Each leaf under a node carries an equal part of its advantage, so that it counts once in all.
    """

    rule: Literal["spo"] = "spo"
    standardise: bool = False
    """Also divide by the siblings' spread."""

    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]:
        children = forest.children

        def value(node: Node) -> float:
            return fmean(map(value, children[node])) if node in children else fmean(rewards[leaf] for leaf in node)

        credit: dict[Node, float] = {}
        for siblings in children.values():
            values = [value(node) for node in siblings]
            if (spread := pstdev(values)) > 1e-9:  # or it is only rounding
                scale = spread + 1e-8 if self.standardise else 1.0
                credit |= {node: (v - fmean(values)) / scale for node, v in zip(siblings, values, strict=True)}
        return [[credit.get(node, 0.0) / len(node) for node in path] for path in forest.paths]
