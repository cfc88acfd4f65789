"""The recurrence in C++, which `setup.py` builds as `native` if it finds a compiler.

`ops.cc` makes two TensorFlow ops of it, and checks what they are given. `loops.h` has the loops,
on top of `products.h` and `vectors.h`, and each of `baseline.cc`, `avx2.cc` and `avx512.cc`
compiles them for one instruction set. `library` loads the result.
"""
