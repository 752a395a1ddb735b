"""What loads an export. It is copied into the export with all that it imports, and needs no Lightning."""
