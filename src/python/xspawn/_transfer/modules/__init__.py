"""State inside modules: finding it, and putting it in a worker's modules."""
