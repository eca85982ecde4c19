"""STILPlus and OSNPlus. Start reading in plus.py."""
