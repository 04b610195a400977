"""A run on disk: its folder, record, resume plan, log and display. Nothing here imports torch."""
