"""The product as a whole: acceptance notebooks, labs, the manual and long runs."""
