"""What is written to disk: whole or absent, stamped with its format, and described by a card."""
