"""Main process: keeping the ledger, and resuming from it."""
