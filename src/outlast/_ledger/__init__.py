"""The SQLite ledgers that remember every attempt."""
