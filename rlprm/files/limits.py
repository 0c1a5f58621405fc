"""Sizes that no real file comes near. Past them a mistake is likelier than a need, and reading on could take hours."""

ROW_CHARACTERS = 10_000_000
NESTING = 100
YAML_CHARACTERS = 1_000_000
YAML_VALUES = 100_000
"""With every alias written out."""
WORKBOOK_BYTES = 2_000_000_000
"""Unpacked."""
STEPS = 5_000
"""In one gold derivation or labelled trace."""
