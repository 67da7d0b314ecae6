"""From a ledger to HTML, JUnit and CSV."""
