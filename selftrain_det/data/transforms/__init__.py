"""Augmentations: the detection levels S1 to S4, and the views of pre-training."""
