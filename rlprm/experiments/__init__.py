"""Comparing rewards: ablations, the credit audit, diversity, and their reports."""
