"""The code that runs in a rank."""
