"""The database, its migrations, and the one transaction."""
