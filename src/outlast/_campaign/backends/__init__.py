"""Where commands run: one back end for each value of a partition's `scheduler`. Runs in the campaign runner."""
