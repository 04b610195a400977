"""`kilnlm compare`: find out whether an idea is better than a baseline.

study.py reads what is to be compared, and ladder.py chooses the model sizes. plan.py works out from the finished runs
which runs come next, with tuner.py. jobs.py maps those runs to the jobs of ordinary sweeps, which local.py or slurm.py
starts. The statistics are the report's.
"""
