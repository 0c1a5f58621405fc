"""Generalised advantage estimation (arXiv 1506.02438)."""

from collections.abc import Sequence


def gae(
    rewards: Sequence[float], values: Sequence[float], mask: Sequence[bool], gamma: float, lam: float
) -> list[float]:
    """An advantage for each token. Where `mask` is false, as on tool output, it is 0 and no time passes.

    A reward that stands there belongs to the policy's token before it.
    """
    advantages = [0.0] * len(rewards)
    next_value = next_advantage = reward = 0.0
    for token in reversed(range(len(rewards))):
        reward += rewards[token]
        if mask[token]:
            delta = reward + gamma * next_value - values[token]
            advantages[token] = next_advantage = delta + gamma * lam * next_advantage
            next_value, reward = values[token], 0.0
    return advantages
