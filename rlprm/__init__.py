"""RL training of reasoning models with process rewards."""
