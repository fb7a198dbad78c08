"""The operator's web console: a page that speaks the protocol, as any other client does."""
