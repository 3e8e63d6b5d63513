"""Read cluster.toml again while a node runs: when its bytes change, and at once on SIGHUP."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from kerolox.node.cluster.layout import Layout
from kerolox.node.config.errors import ConfigError
from kerolox.node.config.loader import load_config
from kerolox.node.config.reader import MAX_FILE_BYTES

log = logging.getLogger("kerolox.admin")

POLL_S = 0.5


async def follow_file(file: Path, layout: Layout, asked: asyncio.Event) -> None:
    """Until cancelled. A file counts once two looks in a row agree, since an editor may be in mid-write."""
    seen: bytes | None = None
    taken: bytes | None = None  # The first round catches a change that came during start-up.
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await asked.wait()
        was_asked = asked.is_set()
        asked.clear()
        previous, seen = seen, await asyncio.to_thread(_bytes_of, file)
        if was_asked or previous == seen != taken:
            taken = seen
            try:
                news = layout.on_file(await asyncio.to_thread(load_config, file))
            except ConfigError as error:
                log.warning("Keeping the configuration as it was, and not %s: %s", file, error)
            else:
                if news or was_asked:
                    log.info("Read %s again: %s.", file, "; ".join(news) or "nothing has changed")


def _bytes_of(file: Path) -> bytes | None:
    """A pipe can be read only once, and a missing file is most likely being replaced."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(MAX_FILE_BYTES + 1)
    return None
