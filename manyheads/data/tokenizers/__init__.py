"""Turns text into ids and back.

Read `base.py` first: its `Tokenizer` is the interface, and `data.vocab_type` chooses the class. `sentence_piece.py` has
the kinds that are learnt here. `hugging_face.py` has a tokenizer of transformers, and the other files serve it.
"""
