"""What every other package stands on: messages, faults, and files that are whole or absent."""
