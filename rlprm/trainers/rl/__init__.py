"""GRPO and PPO. Every use of TRL's private names is in this package."""
