"""OSN. Start reading in osn.py."""
