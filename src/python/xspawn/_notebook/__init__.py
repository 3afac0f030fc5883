"""The code that runs in the notebook's IPython shell: its hooks, magics and hints."""
