"""The calls to the system that concern Python's own objects. The rest is in src/os/."""
