"""Steering a frozen policy with a step scorer, at inference time."""
