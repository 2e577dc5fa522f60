#!/usr/bin/env python
"""Equivalent to `selftrain-det train`."""

import sys

from selftrain_det.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
