"""Installs extensions: from a source to a published revision, running no publisher's code."""
