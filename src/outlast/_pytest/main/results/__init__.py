"""Main process: consumers of the run's events, which write to pytest's hooks, the terminal and JUnit."""
