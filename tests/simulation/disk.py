"""A disk in memory that forgets all that a real one may.

After `crash`, each unsynced sector holds any value that it has had since its last sync, and
each unsynced change to a directory has happened or not, all independently. A failed sync
behaves as on Linux: the bytes stay readable, but no later sync writes them.
"""

import errno
import os
from pathlib import Path
from random import Random

from kerolox.store.disk import Disk, File

SECTOR_BYTES = 512
ZEROS = bytes(SECTOR_BYTES)


def error(code, path=None):
    return OSError(code, os.strerror(code), *([str(path)] if path else []))


class Inode:
    def __init__(self):
        self.sectors = {}  # Only those that take space.
        self.size = 0
        self.history = {}  # For each unsynced sector, its earlier values: the durable one first.
        self.dropped = {}  # The durable values of the sectors whose sync failed.
        self.sizes = []  # Earlier sizes, since the last sync.
        self.locked = False

    def read(self, position, size):
        end = min(position + size, self.size)
        if position >= end:
            return b""
        first, get = position // SECTOR_BYTES, self.sectors.get
        data = b"".join([get(number, ZEROS) for number in range(first, (end - 1) // SECTOR_BYTES + 1)])
        return data[position - first * SECTOR_BYTES : end - first * SECTOR_BYTES]

    def put(self, number, value):
        old = self.dropped.pop(number) if number in self.dropped else self.sectors.get(number)
        self.history.setdefault(number, []).append(old)
        self.place(number, value)

    def place(self, number, value):
        if value is None:
            self.sectors.pop(number, None)
        else:
            self.sectors[number] = value

    def write(self, position, data):
        data = memoryview(data)
        while data:
            number, start = divmod(position, SECTOR_BYTES)
            piece, data = data[: SECTOR_BYTES - start], data[SECTOR_BYTES - start :]
            old = self.sectors.get(number, ZEROS)
            self.put(number, old[:start] + piece + old[start + len(piece) :])
            position += len(piece)
        if position > self.size:
            self.resize(position)

    def resize(self, size):
        if size < self.size:
            self.erase_from(size, self.put)
        self.sizes.append(self.size)
        self.size = size

    def erase_from(self, size, store):
        last, kept = divmod(size, SECTOR_BYTES)
        for number in [number for number in self.sectors if number >= last]:
            is_split = number == last and kept
            store(number, self.sectors[number][:kept] + ZEROS[kept:] if is_split else None)

    def sync(self):
        self.history, self.sizes = {}, []

    def fail_sync(self):
        self.dropped.update({number: values[0] for number, values in self.history.items()})
        self.history = {}

    def crash(self, choose):
        for number, value in self.dropped.items():
            self.place(number, value)
        for number, values in self.history.items():
            self.place(number, choose([*values, self.sectors.get(number)]))
        if self.sizes:
            self.size = choose([*self.sizes, self.size])
            self.erase_from(self.size, self.place)
        self.dropped = {}
        self.sync()


class Directory:
    def __init__(self):
        self.entries = {}
        self.durable = {}
        self.changes = []  # Since the last sync. Each maps names to nodes, or to None, and is atomic.

    def change(self, change):
        self.changes.append(change)
        _apply(self.entries, change)

    def sync(self):
        for change in self.changes:
            _apply(self.durable, change)
        self.changes = []

    def crash(self, choose):
        self.changes = [change for change in self.changes if choose([False, True])]
        self.sync()
        self.entries = dict(self.durable)
        for node in self.entries.values():
            node.crash(choose)

    def inodes(self, path):
        for name, node in sorted(self.entries.items()):
            if isinstance(node, Directory):
                yield from node.inodes(path / name)
            else:
                yield path / name, node


def _apply(entries, change):
    for name, node in change.items():
        if node is None:
            entries.pop(name, None)
        else:
            entries[name] = node


class SimulatedMapping:
    def __init__(self, disk, inode, position, size):
        self._disk, self._inode, self._position, self._size = disk, inode, position, size

    def resident(self, position, size):
        size = self._disk.cached_bytes(min(size, self._size - position))
        return self._inode.read(self._position + position, size)


class SimulatedFile(File):
    def __init__(self, disk, path, inode):
        self._disk, self._path, self._inode = disk, path, inode
        self._boot = disk.boots
        self._holds_lock = self._closed = False
        disk.open_files += 1

    def _enter(self, call):
        if self._closed or self._boot != self._disk.boots:
            raise error(errno.EBADF, self._path)
        self._disk.before_call(call, self._path)
        return self._inode

    def _take(self, position, size):
        numbers = range(position // SECTOR_BYTES, (position + size - 1) // SECTOR_BYTES + 1)
        new = [number for number in numbers if number not in self._inode.sectors] if size else []
        if new and self._disk.capacity_bytes is not None and len(new) * SECTOR_BYTES > self._disk.room():
            raise error(errno.ENOSPC, self._path)
        return new

    def read(self, position, size):
        return self._enter("read").read(position, size)

    def write(self, position, data):
        inode = self._enter("write")
        self._take(position, len(data))
        inode.write(position, data)

    def sync(self):
        inode = self._enter("sync")
        if self._disk.sync_fails(self._path):
            inode.fail_sync()
            raise error(errno.EIO, self._path)
        inode.sync()

    def size(self):
        return self._enter("size").size

    def resize(self, size):
        self._enter("resize").resize(size)

    def allocate(self, position, size):
        inode = self._enter("allocate")
        inode.sectors.update(dict.fromkeys(self._take(position, size), ZEROS))
        if position + size > inode.size:
            inode.resize(position + size)

    def deallocate(self, position, size):
        inode = self._enter("deallocate")
        for number in range(-(-position // SECTOR_BYTES), (position + size) // SECTOR_BYTES):
            inode.put(number, None)

    def map(self, position, size):
        return SimulatedMapping(self._disk, self._enter("map"), position, size)

    def is_orphan(self):
        return False

    def try_lock(self):
        if not self._enter("lock").locked:
            self._inode.locked = self._holds_lock = True
        return self._holds_lock

    def close(self):
        if self._boot == self._disk.boots:
            if self._closed:
                raise AssertionError(f"{self._path} was closed twice")
            self._disk.open_files -= 1
            if self._holds_lock:
                self._inode.locked = False
        self._closed = True


class SimulatedDisk(Disk):
    """Paths are absolute. Faults are switched on through the attributes and the first few methods."""

    def __init__(self, random, size_bytes=2**30):
        self._random = random
        self._root = Directory()
        self._size_bytes = size_bytes
        self.capacity_bytes = None  # Set it, or call `fill`, and writes past it get ENOSPC.
        self.sync_fails = lambda path: False
        self.before_call = lambda call, path: None  # May raise, to fail any call or to crash at it.
        self.cached_share = 1  # The chance that all of a range is in the page cache.
        self._cache_random = Random(0)
        self.boots = 0
        self.open_files = 0

    def kill(self):
        """The process dies: its files close, and the page cache survives."""
        self.boots += 1
        self.open_files = 0
        for _, inode in self._root.inodes(Path("/")):
            inode.locked = False

    def crash(self, keep=None):
        """The power fails. `keep` is the chance that an unsynced change survives; by default, drawn."""
        random = self._random
        chance = random.choice([0, 0.5, 0.9, 1]) if keep is None else keep

        def choose(values):
            if chance in (0, 1):
                return values[-chance]
            return values[-1] if random.random() < chance else random.choice(values[:-1])

        self._root.crash(choose)
        self.kill()

    def cached_bytes(self, size):
        """How much of a range is in the page cache, from its start."""
        random = self._cache_random
        if random.random() < self.cached_share:
            return size
        return int(size * random.random()) if random.random() < self.cached_share else 0

    def fill(self, leave_bytes=0):
        """Let someone else take the free space. Deleting files gives some back."""
        self.capacity_bytes = self.used_bytes() + leave_bytes

    def unfill(self):
        self.capacity_bytes = None

    def flip(self, path, position, mask=None):
        """Damage one byte, in the page cache and on the platter alike."""
        inode = self._find(path)
        number, at = divmod(position, SECTOR_BYTES)
        mask = mask or self._random.randint(1, 255)

        def damaged(sector):
            sector = sector or ZEROS
            return sector[:at] + bytes([sector[at] ^ mask]) + sector[at + 1 :]

        inode.sectors[number] = damaged(inode.sectors.get(number))
        if number in inode.history:
            inode.history[number] = [damaged(value) for value in inode.history[number]]

    def files(self, folder=Path("/")):
        return [path for path, _ in self._find(folder).inodes(folder)]

    def contents(self, path):
        inode = self._find(path)
        return inode.read(0, inode.size)

    def used_bytes(self):
        return sum(len(inode.sectors) for _, inode in self._root.inodes(Path("/"))) * SECTOR_BYTES

    def room(self):
        capacity = self._size_bytes if self.capacity_bytes is None else self.capacity_bytes
        return max(0, capacity - self.used_bytes())

    def new_aio(self, on_done):
        return None

    def open(self, path, *, create=False):
        self.before_call("open", path)
        parent = self._find(path.parent)
        if path.name not in parent.entries:
            if not create:
                raise error(errno.ENOENT, path)
            parent.change({path.name: Inode()})
        return SimulatedFile(self, path, parent.entries[path.name])

    def exists(self, path):
        self.before_call("exists", path)
        return self._lookup(path) is not None

    def list(self, directory):
        self.before_call("list", directory)
        return sorted(self._find(directory).entries)

    def make_directory(self, path):
        self.before_call("make_directory", path)
        node = self._root
        for name in path.parts[1:]:
            if name not in node.entries:
                node.change({name: Directory()})
            node = node.entries[name]

    def sync_directory(self, path):
        self.before_call("sync_directory", path)
        if self.sync_fails(path):
            raise error(errno.EIO, path)
        self._find(path).sync()

    def sync_many(self, files, directories):
        for path in files:
            file = self.open(path)
            try:
                file.sync()
            finally:
                file.close()
        for path in directories:
            self.sync_directory(path)

    def rename(self, source, target):
        self.before_call("rename", target)
        if source.parent != target.parent:
            raise NotImplementedError("a rename across directories")
        self._find(source.parent).change({source.name: None, target.name: self._find(source)})

    def remove(self, path):
        self.before_call("remove", path)
        self._find(path)
        self._find(path.parent).change({path.name: None})

    def remove_tree(self, path):
        for name, node in list(self._find(path).entries.items()):
            (self.remove_tree if isinstance(node, Directory) else self.remove)(path / name)
        self.remove(path)

    def free_bytes(self, path):
        self.before_call("free_bytes", path)
        return self._size_bytes if self.capacity_bytes is None else self.room()

    def total_bytes(self, path):
        return self._size_bytes

    def _lookup(self, path):
        node = self._root
        for name in path.parts[1:]:
            node = node.entries.get(name) if isinstance(node, Directory) else None
        return node

    def _find(self, path):
        node = self._lookup(path)
        if node is None:
            raise error(errno.ENOENT, path)
        return node
