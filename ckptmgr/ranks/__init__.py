"""State that differs between ranks: finding it, storing it, and giving each rank its own back."""
