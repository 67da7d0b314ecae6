"""Runs in the command supervisors: small children of the campaign runner, one for each busy slot."""
