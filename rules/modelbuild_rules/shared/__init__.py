"""What several rules use. Nothing here imports a rule, and no rule imports another."""
