"""`lightning choose`: from a table to the system to ship, within a time budget."""
