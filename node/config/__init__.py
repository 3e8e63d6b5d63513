"""cluster.toml, and the secrets and certificates that it names."""
