#!/usr/bin/env python
"""Equivalent to `selftrain-det evaluate`."""

import sys

from selftrain_det.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
