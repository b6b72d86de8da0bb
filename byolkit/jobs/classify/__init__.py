"""Parts of classify.py."""
