"""Pseudo-labels: predicting, storing and filtering them, and training students on them."""
