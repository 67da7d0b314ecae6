"""`--outlast-watch`: the process that the user starts waits for saves, and a server below it forks each run."""
