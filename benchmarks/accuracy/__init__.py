"""How often the verdicts are right and the fixes cure, and whether published figures agree."""
