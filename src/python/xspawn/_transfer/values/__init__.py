"""The one way to reduce each kind of value."""
