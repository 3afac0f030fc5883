"""xspawn.map: its items, its workers, and the resuming of one that has a name."""
