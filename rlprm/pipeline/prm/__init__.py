"""What `rlprm prm` does."""
