"""The live objects that a manager saves and restores."""
