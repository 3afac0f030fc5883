"""Launches, persistent ranks and jobs: `_ranks/`."""
