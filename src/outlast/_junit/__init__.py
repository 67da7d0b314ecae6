"""Reading JUnit files, whichever tool wrote them. A campaign's `results`, `merge` and shards all read through this."""
