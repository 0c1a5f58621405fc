"""What `rlprm train` does."""
