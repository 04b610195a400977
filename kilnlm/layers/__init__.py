"""The parts that models.py is made of."""
