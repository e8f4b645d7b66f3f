"""Keeping the served models and the models folder in step. Only the event loop calls these modules.

`follower.py` serves what others have written, and `publisher.py` writes this server's own changes.
`journal_folding.py` writes a model's updates into its file, and `kept_versions.py` restores an earlier version.
`polling.py` runs the work that no call asks for.
"""
