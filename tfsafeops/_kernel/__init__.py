"""The ops in C++, which `setup.py` builds as `native` if it finds a compiler.

`ops.cc` makes two TensorFlow ops of the recurrence, by way of `op.h`, and checks what they are
given. `loops.h` has the loops, with the cells' steps in `equations.h`, and each of `baseline.cc`,
`avx2.cc` and `avx512.cc` compiles them for one instruction set. `self_check.cc` compares these
before one is used. `library` loads the result.
"""
