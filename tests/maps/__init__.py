"""`xspawn.map`: `_maps/`."""
