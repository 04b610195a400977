"""The settings, their checks, config files and plugins. Nothing here imports torch."""
