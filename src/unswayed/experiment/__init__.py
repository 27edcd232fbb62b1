"""Settings, run folders, sweeps and reports: what the commands do."""
