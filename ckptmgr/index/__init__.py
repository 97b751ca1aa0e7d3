"""The tensors of a checkpoint: their entries, their boxes, and which rank holds each."""
