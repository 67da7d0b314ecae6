"""Main process: finding out by experiment why a test failed."""
