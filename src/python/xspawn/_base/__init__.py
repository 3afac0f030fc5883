"""The basics that all parts use: the role of this process, options, imports and patches."""
