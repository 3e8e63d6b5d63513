cimport cython

cpdef bytes encode_properties(object properties)
@cython.locals(pair=str, at=Py_ssize_t)
cpdef dict decode_properties(bytes data)
