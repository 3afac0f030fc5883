"""Starting workers, and their output, failures and ends: `_workers/`."""
