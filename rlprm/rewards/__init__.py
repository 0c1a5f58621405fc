"""Rewards score rollouts or their steps. They know no trainer."""
