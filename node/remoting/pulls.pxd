cimport cython

from kerolox.protocol.frame_writer cimport FrameWriter

@cython.locals(writer=FrameWriter)
cpdef tuple pull_answer(object result, object frame)
