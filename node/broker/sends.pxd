cimport cython

from kerolox.node.broker.send_items cimport PropertyScan
from kerolox.protocol.batch cimport ItemWriter
from kerolox.store.log.writer cimport Writer


@cython.final
cdef class Sends:
    cdef object _master, _appender, _catalog, _scheduled, _host, _unique_count, _next_queue
    cdef bytes _store_host, _stamp
    cdef Py_ssize_t _room_bytes, _sure_body_bytes
    cdef str _unique_prefix
    cdef PropertyScan _scan
    cdef ItemWriter _item
    cdef readonly dict handlers

    @cython.locals(name=str, body=bytes, properties=bytes, stamp=bytes, topic=dict)
    cdef object _stage(self, Writer writer, object send, dict stored, bytes born_host, object call)
