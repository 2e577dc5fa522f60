"""Export of detectors for deployment."""
