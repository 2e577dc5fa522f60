"""Operators that detectors are built from: sparse convolution, RoIAlign and losses."""
