"""Starting workers and handing them tasks. docs/architecture.md has the overview."""
