"""Arms times seeds: their design, their runs, and what the results show."""
