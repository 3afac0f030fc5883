"""xspawn.export; see "Scripts" in docs/architecture.md."""
