"""Using a model: decoding and scores."""
