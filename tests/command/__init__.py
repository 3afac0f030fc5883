"""The `xspawn` command: src/cli/ and `_programs/`."""
