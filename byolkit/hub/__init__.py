"""Reading a Hugging Face model's files, and writing its card."""
