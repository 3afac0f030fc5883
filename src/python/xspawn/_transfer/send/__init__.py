"""The sending side of a hand-over, which takes a snapshot of all that some work reaches."""
