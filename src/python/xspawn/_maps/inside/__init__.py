"""The code of a map that runs only in its workers, and in the ranks of its job."""
