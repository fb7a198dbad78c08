"""The store, blobs, leases and a bus on PostgreSQL, for any number of hosts."""
