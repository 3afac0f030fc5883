"""Restoring a snapshot."""
