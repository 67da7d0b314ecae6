"""The pytest plugin. Each package below says which process it runs in."""
