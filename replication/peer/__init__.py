"""Links between nodes, and the handshake that authenticates them."""
