"""Results for people: tables, the HTML page and W&B."""
