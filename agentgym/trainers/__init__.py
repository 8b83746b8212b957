"""Packing, losses, the learner and the training loop."""
