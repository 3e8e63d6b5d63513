cimport cython
from libc.stdint cimport int64_t

from kerolox.protocol.buffers cimport Builder, Bytes

cdef int64_t _ENTRY_BYTES, _WORD_MASK


@cython.final
@cython.no_gc
cdef class EntryCursor:
    cdef Bytes _data
    cdef readonly int64_t count, log_offset, size, tag_hash

    @cython.locals(at=int64_t)
    cpdef void move_to(self, int64_t number)


cpdef int64_t hash_tag(bytes tag) except? -1
cpdef void add_entry(Builder output, int64_t log_offset, int64_t size, int64_t tag_hash)
@cython.locals(value=int64_t, all_bits=int, unit=cython.uchar, wide=bytes, at=Py_ssize_t)
cpdef int64_t extend_hash(int64_t start, bytes text) except -1
cpdef int64_t as_signed(int64_t word) noexcept
