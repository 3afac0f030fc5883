"""The xeus kernel and its shell: `_kernel/` and kernel/."""
