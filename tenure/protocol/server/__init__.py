"""The server end of the protocol: transports, authentication, connections and HTTP routes."""
