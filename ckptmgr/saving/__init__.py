"""How captured state reaches storage."""
