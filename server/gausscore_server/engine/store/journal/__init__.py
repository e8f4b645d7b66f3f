"""A model's updates on the disk (docs/model-file.md). Everything here blocks, so worker threads call it.

`records.py` is one journal file. `history.py` and `history_writer.py` read and write the hidden folder with all of a
model's journals. `append.py` turns an update into a record, and `replay.py` turns records into versions.
"""
