"""Parts of finetune_text.py."""
