"""Which rollouts of a group share which steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rlprm.types import Rollout

Node = frozenset[int]
"""The steps between two forks, known by the leaves under them."""


@dataclass(frozen=True)
class Forest:
    """Leaves are numbered from 0, in the order of these lists."""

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
