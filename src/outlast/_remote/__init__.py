"""Starting an agent on another machine, and talking to it. It knows nothing of what the agent is for.

```text
caller       client.py       sends and receives messages; may be busy or suspended for any time
└─ relay     relay.py        owns the engines, keeps the heartbeat, and ends them all when the caller goes
   └─ engine engines.py      srun (slurm.py), ssh or a prefix: it allocates, authenticates and carries bytes (wire.py)
      ┊
      supervisor supervisor.py   on the machine: keeps the heartbeat, and ends all below it when the relay goes
      └─ agent   connection.py   any Python program
```
"""
