"""Examples for training: prepared once, split, and served in an order that the step decides."""
