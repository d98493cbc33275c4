"""What builds a BlockMask. These modules load NumPy or PyTorch, so they are imported on first use."""
