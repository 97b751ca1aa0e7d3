"""Live objects to plain data and bytes, and back."""
