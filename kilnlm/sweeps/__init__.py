"""Sweeps: many jobs from one file.

numbering.py gives each job a number that survives edits of the file, and manifest.py stores those numbers. jobs.py
turns a number into settings, plan.py finds how far each job has got, and launch.py starts the unfinished ones through
local.py or slurm.py.
"""
