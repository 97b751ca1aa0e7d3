"""What a handler hands back for a restore to run."""


class Mismatch(Exception):
    """Why a saved value does not fit its object."""
