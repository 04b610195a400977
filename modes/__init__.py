"""What a run trains. A mode gives train.py a model and its rows; the second is in memory/."""
