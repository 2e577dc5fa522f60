"""Logging, file I/O, communication between processes, and errors."""
