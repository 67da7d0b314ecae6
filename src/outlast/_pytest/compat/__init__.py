"""Every use of another project's private parts: pytest's, its plugins' and CPython's. Runs in every process."""
