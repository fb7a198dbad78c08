"""Hosts on Ray: the gateway and the shards."""
