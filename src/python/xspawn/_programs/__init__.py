"""The entry points of new interpreters. They put the other parts together."""
