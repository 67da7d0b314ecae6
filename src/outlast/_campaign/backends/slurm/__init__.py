"""Commands as Slurm batch jobs. Runs in the campaign runner.

`job` sees one command through; `cluster` talks to Slurm for all of them at once; `dialect` knows Slurm's
words; `files` is what a job and the runner tell each other through the shared file system; and `wrapper.sh`
is the only part that runs on a node.
"""
