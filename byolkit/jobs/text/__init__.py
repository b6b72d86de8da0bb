"""Parts of pretrain_roberta_byol.py."""
