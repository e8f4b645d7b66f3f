"""One module for each command. Only the module of the command that runs is imported, but `--help` imports them all.

So a module may import PyArrow at its top, but whatever loads kernels only inside a function.
"""
