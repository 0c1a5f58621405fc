"""How much a policy's answers vary, before and after RL."""
