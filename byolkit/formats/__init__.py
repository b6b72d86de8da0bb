"""What stored folders say about themselves, and how those of earlier releases are read."""
