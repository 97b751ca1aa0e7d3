"""The `.pth` byte format: checksummed chunks out, verified ranges in. It knows no tensors."""
