"""This machine's executor, and its pool of workers."""
