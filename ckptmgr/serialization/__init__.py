"""Nested state as plain data, and the way from that to a pickle and back."""
