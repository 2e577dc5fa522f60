"""Self-contained HTML pages, without scripts or external files. All names are escaped."""
