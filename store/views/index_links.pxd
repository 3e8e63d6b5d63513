cimport cython
from libc.stdint cimport int64_t, uint32_t

from kerolox.protocol.buffers cimport Bytes

cdef extern from "<arpa/inet.h>" nogil:
    uint32_t htonl(uint32_t word)

@cython.locals(count=Py_ssize_t, number=Py_ssize_t, at=Py_ssize_t, word=Py_ssize_t)
cpdef int64_t fill_entries(uint32_t[::1] entries, Bytes keys, int64_t begin_ms, int64_t floor_ms) except? -1

@cython.locals(count=Py_ssize_t, slot_count=uint32_t, number=Py_ssize_t, slot=uint32_t)
cpdef void link(uint32_t[::1] entries, uint32_t[::1] slots, int64_t first_number)

@cython.locals(used=Py_ssize_t, slot=Py_ssize_t)
cpdef Py_ssize_t count_used(const uint32_t[::1] slots) except -1
