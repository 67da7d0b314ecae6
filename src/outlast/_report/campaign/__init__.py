"""Reports of a campaign. Runs in `outlast report`, which forks helpers for a large one."""
