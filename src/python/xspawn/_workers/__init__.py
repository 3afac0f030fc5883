"""Starting workers, and the life of one; see docs/architecture.md."""
