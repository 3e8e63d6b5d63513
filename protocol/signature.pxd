# Compiled as it is, since a port with users checks every request.
