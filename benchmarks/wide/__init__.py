"""Every call and command, through every interface, on inputs that nothing was tuned to. It looks for cliffs.

`python -m benchmarks.wide [WORD ...]` runs the rows whose work and size have all the words. A word that names an
interface, such as `HTTP` or `--server`, runs only the interfaces that are named.
"""
