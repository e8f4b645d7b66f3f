"""Moved to table_folding.py."""

from gausscore_server.engine.store.table_folding import TableFolding

BackgroundFolding = TableFolding
