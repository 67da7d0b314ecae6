"""What may start, and what an attempt means. No I/O and no clock: events in, commands out.

Runs in the main process of a pytest run, and in the campaign runner.
"""
