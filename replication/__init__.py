"""Keep a replica group's logs identical, and choose its master. Internal: names here may change."""

import kerolox.protocol  # noqa: F401 (It chooses the kernel's form, before any of it loads.)
