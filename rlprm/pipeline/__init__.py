"""What the commands do, from a recipe to its results. Each command has a folder; what they share lies here."""
