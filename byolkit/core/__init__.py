"""What any training loop needs: errors, options, data order, runs and torch state."""
