"""The `byolkit` command."""
