"""The suites of real projects, run plainly, under xdist and under outlast, and compared test by test."""
