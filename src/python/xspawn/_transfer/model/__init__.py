"""What a definition, a binding, a path and a manifest are."""
