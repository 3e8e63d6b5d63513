"""Background work on an open store: retention, the scrub and disk space."""
