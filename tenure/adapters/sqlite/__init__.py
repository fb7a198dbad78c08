"""The store on SQLite, for one host."""
