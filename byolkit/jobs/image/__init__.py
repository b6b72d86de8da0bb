"""Parts of pretrain_image_byol.py."""
