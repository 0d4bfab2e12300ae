"""The commands as functions. Each module has the table of a command's flags, its function, and its result.

A function imports torch only after it has checked its keywords and paths, so that a typo is reported at once.
"""
