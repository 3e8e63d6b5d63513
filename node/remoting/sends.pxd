cimport cython

from kerolox.protocol.frame_writer cimport FrameWriter

cdef object _read_long, _read_compact
cdef bytes _REGION

@cython.locals(fields=dict)
cpdef object replica_group_of(object frame)
@cython.locals(writer=FrameWriter, host=object, host_hex=bytes, place=Py_ssize_t)
cpdef bytes encode_receipts(list frames, list results, object refuse=*)
@cython.locals(place=Py_ssize_t)
cdef void _add_receipt(FrameWriter writer, object receipt, bytes host_hex)
