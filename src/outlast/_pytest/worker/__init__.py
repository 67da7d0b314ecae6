"""Runs in a worker: running tests, and forwarding their reports."""
