"""The operating system: process trees, readings of the machine, sizes and durations."""
