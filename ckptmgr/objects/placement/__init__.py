"""Finds the memory that each saved tensor, array and `bytes` is read into, before any is read.

That is the live value in its place, if that fits, and otherwise new memory, which needs no further
copy. What was one value or views of one array at the save is so again. All objects are placed
together, since a view may come before its array, or lie in another object.
"""
