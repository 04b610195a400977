"""What a run will cost in memory and time, from small trials: for `kilnlm check` and for micro_batch_size=auto."""
