"""The typed config, and its loading.

`loading.load_config` turns YAML files and `key=value` overrides into a `schema.Config`, each of whose sections has a
file of its own. A key is declared with `policy.setting`, which says how a resumed run, a fine-tune and prepared data
treat it. `resolved.py` has the completed sections that the data and the model read, and `seams.py` the tables of the
classes that a config can choose. Read `schema.py` first.
"""
