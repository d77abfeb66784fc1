"""Vocabularies and move encoding. `tokenizer.py` ships in an entry as it is."""
