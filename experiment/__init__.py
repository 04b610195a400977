"""Settings, sweeps, the run folder and logging. Nothing here imports torch."""
