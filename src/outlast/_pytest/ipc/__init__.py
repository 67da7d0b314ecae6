"""How the processes of a run talk: messages, channels and shared memory. Runs in all of them."""
