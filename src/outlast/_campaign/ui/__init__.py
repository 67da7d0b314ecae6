"""Shows events and results. Runs in the campaign runner, and in `status`."""
