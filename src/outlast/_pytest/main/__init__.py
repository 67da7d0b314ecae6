"""Runs only in the main process, the `pytest` that the user started: results, the ledger, and other machines."""
