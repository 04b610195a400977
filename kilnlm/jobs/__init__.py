"""A sweep's jobs and their numbers. kilnlm/sweep.py starts them.

numbering.py gives each job a number that survives edits of the file, and manifest.py stores those numbers. choosing.py
turns a number into settings, parents.py finds a branch's parent, and states.py finds how far each job has got.
"""
