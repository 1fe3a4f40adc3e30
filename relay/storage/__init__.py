"""What survives a restart: local snapshots, bootstrap files, overrides."""
