"""Argument parsing and wiring. Runs first in every `outlast` command."""
