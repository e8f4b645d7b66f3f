"""Moved to disk/folder.py."""

from gausscore_server.engine.store.disk.folder import Folder as Folder
