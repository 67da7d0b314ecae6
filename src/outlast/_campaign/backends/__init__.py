"""Where commands run: one module per value of a partition's `scheduler`."""
