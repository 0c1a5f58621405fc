"""Pure functions that measure, with their uncertainty."""
