"""One short file per strategy. Import them from `avalanche_ext`."""
