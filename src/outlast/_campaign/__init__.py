"""The campaign door."""
