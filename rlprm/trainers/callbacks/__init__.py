"""What watches an RL run, and may end it."""
