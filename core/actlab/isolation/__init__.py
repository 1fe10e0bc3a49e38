"""Lets us run a user's model without changing it, or anything else of theirs."""
