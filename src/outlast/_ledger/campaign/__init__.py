"""A campaign's ledger and its locks. The campaign runner writes it, and any `outlast` command may read it."""
