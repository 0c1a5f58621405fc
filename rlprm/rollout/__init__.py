"""From problems to groups of rollouts."""
