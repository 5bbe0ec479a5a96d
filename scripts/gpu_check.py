"""Checks and times jaxinfer on a card. The code is in gpu_check/, and docs/internals/gpu-check.md describes it."""

import sys

from gpu_check.cli import main  # the folder: Python prefers a package to a module of the same name

if __name__ == "__main__":
    sys.exit(main())
