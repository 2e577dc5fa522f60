#!/usr/bin/env python
"""Equivalent to `selftrain-det label`."""

import sys

from selftrain_det.cli import main

if __name__ == "__main__":
    main(["label", *sys.argv[1:]])
