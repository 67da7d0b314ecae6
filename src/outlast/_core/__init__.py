"""What may start, and what an attempt means. No I/O and no clock: events in, commands out."""
