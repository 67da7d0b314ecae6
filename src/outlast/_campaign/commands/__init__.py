"""One file for each sub-command. `run`, `soak`, `bisect` and `prune` make their process the campaign runner."""
