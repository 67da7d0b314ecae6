"""What the ledger says of each cell. It writes nothing. Runs in the campaign runner, `status` and `report`."""
