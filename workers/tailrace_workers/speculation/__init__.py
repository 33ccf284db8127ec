"""Guesses at a sequence's next tokens. They decide only how fast it runs, never what it says."""
