"""A step scorer as an HTTP service."""
