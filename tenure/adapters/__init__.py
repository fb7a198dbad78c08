"""The ports, implemented on real things. Only `tenure.host` names them."""
