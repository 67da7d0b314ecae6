"""Runs in an agent: on another machine, it collects the suite and stands where a main process would, above workers.

It decides which slot runs which test. What a result means, and all that is recorded, is up to the main process.
"""
