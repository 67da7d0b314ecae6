"""A campaign's ledger: its rows, its readers, its one writer, and the locks between them."""
