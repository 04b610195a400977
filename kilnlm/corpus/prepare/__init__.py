"""Turn text into token shards.

inputs.py lists the files, readers.py cuts them into blocks, and encoding.py sends the blocks to workers, which parse
and tokenize them with documents.py. preparation.py writes the result. text_cache.py does all this for a run on text.
"""
