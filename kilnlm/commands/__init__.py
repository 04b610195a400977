"""The flags and the printing of each `kilnlm` command."""
