"""The keys, their checks, plugins, the YAML file and the sweep grid. Nothing here imports torch."""
