"""When to save, and when to stop."""
