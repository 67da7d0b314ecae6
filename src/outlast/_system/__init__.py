"""The operating system: process trees, framing, readings of the machine, sizes and durations. Any process."""
