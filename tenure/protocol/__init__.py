"""JSON-RPC and HTTP: the methods, their server and client, and the transports between them."""
