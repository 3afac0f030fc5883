"""The one answer to whether a value has changed, and what is spared by it."""
