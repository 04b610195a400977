"""One file for each `kilnlm` command but train."""
