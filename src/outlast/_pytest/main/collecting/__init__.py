"""Watching the main process from outside while it imports the suite, which may hang it or kill it.

A thread could not do that: it would make the process unsafe to fork, and would die with it.
"""
