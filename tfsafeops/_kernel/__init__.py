"""The ops in C++, which `setup.py` builds as `native` if it finds a compiler.

By way of `op.h`, `ops.cc` makes two TensorFlow ops of the recurrence, and `private_ops.cc` two of a
private step's norms and noise. They check what they are given. `loops.h` has the loops, with the
cells' steps in `equations.h`, and each of `baseline.cc`, `avx2.cc` and `avx512.cc` compiles them
for one instruction set. `self_check.cc` compares these before one is used. `library` loads the
result.
"""
