"""The trainers that a server holds: their graphs, their memory, their turns on the device, and their snapshots."""
