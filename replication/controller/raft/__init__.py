"""The controller's value on embedded Raft."""
