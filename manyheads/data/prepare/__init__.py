"""From corpora to a data folder. `data_folder` is the way in."""
