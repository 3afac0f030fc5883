"""The code that runs only inside workers."""
