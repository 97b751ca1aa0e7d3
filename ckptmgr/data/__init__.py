"""Data loaders whose position can be saved.

`ElasticLoader` keeps its own. Any other `DataLoader` is followed from outside: `position.py` is the
way in. A *pass* is one iteration over a loader, and a *stream* is an iterable dataset.
"""
