"""Step labels for training PRMs. Labellers, unlike scorers, may read the reference."""
