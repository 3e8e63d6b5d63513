cimport cython
from libc.stdint cimport int64_t

from kerolox.protocol.buffers cimport Builder

cdef bytes _JSON_END
cdef int64_t _VERSION, _RESPONSE, _PYTHON


@cython.final
cdef class FrameWriter:
    cdef readonly Builder output
    cdef int64_t _start, _opaque, _fields_start, _value_start
    cdef bint _binary

    cpdef void begin_response(self, int64_t code, int64_t opaque, bint binary)
    cpdef void begin_binary(
        self, int64_t code, int64_t language, int64_t version, int64_t opaque, int64_t flag, bytes remark
    )
    cpdef void add(self, bytes name, bytes value)
    cpdef void add_count(self, bytes name, int64_t value)
    cpdef void add_text(self, bytes name, str value)
    cpdef void end(self, int64_t body_size)
    cpdef void open_field(self, bytes name)
    cpdef void close_field(self)
