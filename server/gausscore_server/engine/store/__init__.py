"""The models being served, their memory and their folder, and every change to them.

Start at `store.py`, which makes each change. A server without a models folder needs only the modules beside it.
The three packages add the folder, and each uses those listed after it:

- `persistence/` runs on the event loop, and keeps the models in memory and those on the disk in step.
- `journal/` reads and writes a model's updates, and keeps its earlier version.
- `disk/` lists, locks and replaces the model files.
"""
