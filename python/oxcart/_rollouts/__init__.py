"""Rollout, which runs a policy on envs and gives unrolls, and the targets that learn from them."""
