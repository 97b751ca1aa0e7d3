"""All that reads DeepSpeed's own attributes. It never imports DeepSpeed."""
