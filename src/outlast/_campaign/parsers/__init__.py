"""Reads the output and the result files of a run. The runner has a command supervisor do it."""
