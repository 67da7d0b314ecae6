"""Runs in the main process: the `pytest` that the user started. It collects, schedules and reports."""
