"""The stream from a master to its slaves: epochs, the in-sync set and repair."""
