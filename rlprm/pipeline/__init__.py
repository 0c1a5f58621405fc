"""From a recipe to a finished run. Only this package knows the whole recipe."""
