"""One immutable version of a model, the changes that make the next one, and its file.

- `model.py` is a version. Its parts are in `vocabulary.py` and `labels.py`, `known.py` and `answers.py`, `tags.py`
  and `pages.py`, and `versions.py` hashes them.
- `building.py` makes a model from blocks of rows.
- `updating.py` checks a caller's update and turns it into ids, and `change.py` applies that.
- `file.py` reads and writes a model's file, and `rewriting.py` writes that of a changed model.
- `queries.py` and `filters.py` turn a caller's keys and tags into what a scan takes.
"""
