"""`skip_frozen`: a save leaves out the frozen base model, and a load checks the live one."""
