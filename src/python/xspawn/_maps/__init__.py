"""The implementation of xspawn.map: its items, its workers, and the resuming of a named map."""
