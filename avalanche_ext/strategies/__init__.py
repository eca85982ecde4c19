"""Each method's plugin on our own loop. Import them from `avalanche_ext`."""
