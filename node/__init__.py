"""One process of a cluster: configuration, broker and Remoting server. Internal: names here may change."""

import kerolox.protocol  # noqa: F401 (It chooses the kernel's form, before any of it loads.)
