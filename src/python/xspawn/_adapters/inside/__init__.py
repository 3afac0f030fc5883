"""Adapters that only workers and ranks apply."""
