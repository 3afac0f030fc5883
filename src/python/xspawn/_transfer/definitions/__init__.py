"""Functions and classes as a skeleton and bindings, and values that refer to them."""
