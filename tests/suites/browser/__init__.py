"""The kernel in JupyterLab, in a real browser. Screenshots go to the folder SCREENSHOTS."""
