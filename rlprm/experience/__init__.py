"""From problems to what the loss reads: sampling and scoring a generation batch, its advantages, and its tensors."""
