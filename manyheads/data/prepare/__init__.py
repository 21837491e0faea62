"""Makes a data folder from corpora: a tokenizer, shuffled shards, the validation set, a report and a manifest.

Enter at `data_folder.prepare`, which makes the folder or checks the one that is there. Read `building.py` first: it
takes the text through `cleaning.py`, `shuffle.py` and `augmentation.py`, and `report.py` keeps the account.
"""
