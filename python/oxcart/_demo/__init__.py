"""IMPALA on CartPole. `train.py` is the place to start reading."""
