"""Cheap guesses at the target's next tokens, behind `base.Drafter`."""
