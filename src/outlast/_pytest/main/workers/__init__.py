"""Main process: this machine's executor, and its pool of workers."""
