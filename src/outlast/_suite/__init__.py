"""The pytest door. Each module says which process it runs in."""
