"""The stored form of a session, and its reading and writing through the ports. It blocks."""
