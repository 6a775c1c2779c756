"""What a refused site is: the thing that we fuse, something else, or nothing worth a word.

A matcher stops at the first thing that it cannot take, often before it knows. So this looks again,
roughly. It decides only what users are told, and never what is rewritten.
"""
