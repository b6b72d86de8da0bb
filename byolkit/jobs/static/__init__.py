"""Parts of train_static.py."""
