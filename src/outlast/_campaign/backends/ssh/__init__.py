"""Commands on hosts that the user's OpenSSH reaches.

`backend` deals a partition's commands to its hosts, and keeps a connection to each. `agent` runs on a host, where it
gives commands to the local back end. Logs and result files always come back through ssh, so no verdict rests on how
soon a network file system shows a write.
"""
