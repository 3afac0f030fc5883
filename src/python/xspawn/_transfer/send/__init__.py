"""Taking a snapshot of what some work reaches."""
