"""The user's model and batches: naming, copying, checking and calling them. Private."""
