"""The notebook's side: what runs in the kernel's IPython shell."""
