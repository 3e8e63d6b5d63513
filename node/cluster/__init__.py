"""Which node serves a request: forwarding, hand-over and several replica groups."""
