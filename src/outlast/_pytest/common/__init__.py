"""Small tools that the main process and the workers both use."""
