"""Reports of the runs in a pytest ledger."""
