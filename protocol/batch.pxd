cimport cython
from libc.stdint cimport int64_t

from kerolox.protocol.buffers cimport Builder, Bytes


@cython.final
cdef class ItemCursor:
    cdef readonly Bytes data
    cdef readonly int64_t count, flag, body_start, body_end, properties_start, end

    cpdef void open(self, bytes batch)
    cpdef bint advance(self) except -1


@cython.final
cdef class ItemWriter:
    cdef readonly Builder output

    cpdef void add(self, int64_t flag, bytes body, bytes properties)
