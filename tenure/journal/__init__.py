"""Reads and writes sessions in their stored form, through the ports. Every function blocks."""
