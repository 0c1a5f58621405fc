# Step rewards for arithmetic on reports, from a forest that traces each operand to its row and column.
# It learns from the starting policy's own rollouts, labelled by gold derivations and right siblings, and is cached.
prm:
  labels: {method: derivation, problems: 300, samples: 8}
  training: {backbone: forest}
weight: 1.0
