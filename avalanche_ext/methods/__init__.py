"""A folder for each paper, one for our extensions, and a file for each baseline."""
