"""Words, tokens and languages, without a framework."""
