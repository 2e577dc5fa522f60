"""Datasets, samples, batches and detections."""
