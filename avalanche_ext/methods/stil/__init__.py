"""STIL. Start reading in stil.py."""
