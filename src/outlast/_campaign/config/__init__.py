"""The campaign file, its cells, their needs and their fingerprints. Runs in every `outlast` command."""
