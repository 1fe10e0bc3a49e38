"""Any module with its data, loss and optimizer, and the changes that can be made to a copy."""
