"""What a run leaves behind: its folder, its logs and the cache."""
