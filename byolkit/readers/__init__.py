"""The readers that all scripts share. They take files as people save them."""
