"""A handler for each kind of object: it captures, checks and loads that kind."""
