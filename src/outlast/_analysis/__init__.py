"""Numbers in, verdicts out: intervals, comparisons, bisection and change points. No I/O."""
