"""From a ledger to HTML, JUnit and CSV. Runs in `outlast report` and `outlast merge`."""
