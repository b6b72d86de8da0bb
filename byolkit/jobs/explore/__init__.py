"""Parts of explore.py."""
