"""The recipe: its sections, presets and overrides, and where the files that it names are looked for."""
