"""The test of whether a value has changed, and the caches that rely on it."""
