"""The server as a process: its signals, its log, torchrun, and the garbage collector's settings."""
