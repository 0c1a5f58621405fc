"""What `rlprm search` and `rlprm eval` do."""
