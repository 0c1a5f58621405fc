"""Credit from the rewards at a tree's leaves. Each rule gives an advantage for every step of every leaf's path."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, pstdev
from typing import Literal, Self

from rlprm.credit.base import AdditiveRule, ScoredRollout, standardise
from rlprm.types import Rollout

Node = frozenset[int]
"""The steps between two forks, known by the leaves under them."""


@dataclass(frozen=True)
class Forest:
    """Which rollouts of a group share which steps. Leaves are numbered from 0, in the order of these lists."""

    trees: Sequence[int]
    """The tree that each leaf is in."""
    paths: Sequence[Sequence[Node]]
    """For each leaf, the node of each of its steps."""

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], leaves: Sequence[int] | None = None) -> Self:
        """`leaves` picks the rollouts to keep. Steps that are equal by chance are still different nodes."""
        trees: list[int] = []
        authors: list[list[int]] = []  # for each step of each rollout, the rollout that sampled it
        for index, rollout in enumerate(rollouts):
            shared = authors[rollout.fork.trunk][: rollout.fork.steps] if rollout.fork else []
            authors.append(shared + [index] * (len(rollout.steps) - len(shared)))
            trees.append(trees[rollout.fork.trunk] if rollout.fork else index)

        leaves = range(len(rollouts)) if leaves is None else leaves
        under: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        for leaf, index in enumerate(leaves):
            for step in enumerate(authors[index]):
                under[step].add(leaf)
        paths = [[frozenset(under[step]) for step in enumerate(authors[index])] for index in leaves]
        return cls([trees[index] for index in leaves], paths)

    @property
    def root(self) -> Node:
        """It spans all the trees."""
        return frozenset(range(len(self.paths)))

    @property
    def children(self) -> dict[Node, list[Node]]:
        """For each node that forks, from the root down."""
        children: defaultdict[Node, dict[Node, None]] = defaultdict(dict)
        for path in self.paths:
            for parent, node in zip([self.root, *path], path, strict=False):
                if node != parent:
                    children[parent][node] = None
        return {parent: list(nodes) for parent, nodes in children.items()}


class TreeRule(AdditiveRule):
    scope = "whole rollouts"

    @abstractmethod
    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]: ...

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        known = {index: score for index, member in enumerate(group) if (score := member.scores[-1]) is not None}
        found: dict[int, list[float]] = {}
        if len(set(known.values())) > 1:
            forest = Forest.of([member.rollout for member in group], list(known))
            found = dict(zip(known, self.advantages(forest, list(known.values())), strict=True))
        return [found.get(index, [0.0] * len(member.scores)) for index, member in enumerate(group)]


class TreeGrpo(TreeRule):
    """Tree-GRPO (arXiv 2509.21240): a leaf's z-score in its own tree plus that among all leaves, on its whole path."""

    rule: Literal["tree_grpo"] = "tree_grpo"

    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]:
        values = standardise(rewards, min_std=0)
        for tree in set(forest.trees):
            leaves = [leaf for leaf, own in enumerate(forest.trees) if own == tree]
            for leaf, within in zip(leaves, standardise([rewards[leaf] for leaf in leaves], 0), strict=True):
                values[leaf] += within
        return [[value] * len(path) for value, path in zip(values, forest.paths, strict=True)]


class TreeRl(TreeRule):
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


class Spo(TreeRule):
    """SPO-tree (arXiv 2505.23564): a node's value, the mean of its children's, against its siblings'.

    Each leaf under a node carries an equal part of its advantage, so that it counts once in all.
    """

    rule: Literal["spo"] = "spo"
    standardise: bool = False
    """Also divide by the siblings' standard deviation."""

    def advantages(self, forest: Forest, rewards: Sequence[float]) -> list[list[float]]:
        children = forest.children

        def value(node: Node) -> float:
            return fmean(map(value, children[node])) if node in children else fmean(rewards[leaf] for leaf in node)

        credit: dict[Node, float] = {}
        for siblings in children.values():
            values = [value(node) for node in siblings]
            if (std := pstdev(values)) > 1e-9:  # or it is only rounding
                scale = std + 1e-8 if self.standardise else 1.0
                credit |= {node: (v - fmean(values)) / scale for node, v in zip(siblings, values, strict=True)}
        return [[credit.get(node, 0.0) / len(node) for node in path] for path in forest.paths]
