"""Runs the command line for `python -m qconvert`."""

from qconvert.cli import main

main()
