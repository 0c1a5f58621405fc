"""Training on fixed data: the warm start, PRMs, agents, judges and RLAG."""
