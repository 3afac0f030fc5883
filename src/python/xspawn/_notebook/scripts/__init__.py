"""The implementation of `xspawn.export`. See "Scripts" in docs/architecture.md."""
