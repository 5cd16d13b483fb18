"""When and how much to draft. Pure code: no model, and no clock of its own."""
