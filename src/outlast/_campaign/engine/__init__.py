"""Takes cells through their stages, and emits events. Runs in the campaign runner."""
