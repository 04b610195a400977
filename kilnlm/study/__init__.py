"""A study of `kilnlm compare`. kilnlm/compare.py decides which runs come next, with the search in tuner.py.

variants.py reads what is to be compared, ladder.py chooses the model sizes, and cost.py says what that will take.
folder.py maps the runs to the jobs of ordinary sweeps, and running.py starts those here or on SLURM.
"""
