"""The simulated disk, as seen from outside its machine: look into it, or harm it, unnoticed by the node."""

from struct import unpack

from kerolox.store.directory import LOG_FOLDER
from kerolox.store.log.segments import file_name
from tests.simulation.disk import SECTOR_BYTES, ZEROS, SimulatedDisk
from tests.simulation.plan import DATA


class Drive(SimulatedDisk):
    def log_bytes(self, segment_bytes, start, end, *, durable):
        """With `durable`, the least that a power cut now would leave. What is missing reads as zeros."""
        folder = self._root
        for name in (*DATA.parts[1:], LOG_FOLDER):
            folder = folder and (folder.durable if durable else folder.entries).get(name)
        files = (folder.durable if durable else folder.entries) if folder else {}
        pieces = []
        while start < end:
            position = start % segment_bytes
            size = min(end - start, segment_bytes - position)
            data = b""
            if inode := files.get(file_name(start - position)):
                data = _read_durable(inode, position, size) if durable else inode.read(position, size)
            pieces.append(data.ljust(size, b"\0"))
            start += size
        return b"".join(pieces)

    def durable_mark(self):
        inode = self._lookup(DATA / "marks")
        return unpack(">8xq", _read_durable(inode, 0, 16).ljust(16, b"\0"))[0] if inode else 0

    def has(self, path):
        return self._lookup(path) is not None

    def has_settled_copies(self, path):
        copy = path.with_name(f"{path.name}.copy")
        if not (self.has(path) and self.has(copy)) or self._find(path.parent).changes:
            return False
        return self.contents(path) == self.contents(copy) and self.contents(path).count(b"\n") == 2

    def shorten(self, path, size):
        inode = self._find(path)
        inode.resize(size)
        inode.sync()

    def lose(self, path):
        folder = self._find(path.parent)
        folder.change({path.name: None})
        folder.sync()


def _read_durable(inode, position, size):
    def sector(number):
        if number in inode.history:
            return inode.history[number][0] or ZEROS
        return (inode.dropped if number in inode.dropped else inode.sectors).get(number) or ZEROS

    first, end = position // SECTOR_BYTES, min(position + size, inode.sizes[0] if inode.sizes else inode.size)
    data = b"".join([sector(number) for number in range(first, (end - 1) // SECTOR_BYTES + 1)])
    return data[position - first * SECTOR_BYTES : max(0, end - first * SECTOR_BYTES)]
