"""Step scorers, for inference only."""
