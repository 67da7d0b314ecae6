"""Reports of the runs in a pytest ledger. Runs in `outlast report`."""
