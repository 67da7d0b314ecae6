"""The programs that the campaigns of `outlast init` run, with `python -m`. They have no other interface."""
