"""Main process: a run on several machines. A run on one never imports this."""
