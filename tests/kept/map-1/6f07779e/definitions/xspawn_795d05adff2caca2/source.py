# Definitions that xspawn extracted from a notebook.
