# Compiled as it is, since every request passes through `header`.
