"""What follows training: a policy exported, and answering new questions from a file or over HTTP."""
