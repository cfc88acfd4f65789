from glob import glob

from setuptools import Extension, setup

KERNEL = "tfsafeops/_kernel"

# Optional: if it does not build, the layers run in TensorFlow's own ops.
native = Extension(
    "tfsafeops._kernel.native",
    sources=sorted(glob(f"{KERNEL}/*.cc")),
    depends=sorted(glob("tfsafeops/**/*.h", recursive=True)),
    # -fno-fast-math undoes any -ffast-math in CFLAGS, which would break the rounding in vectors.h.
    extra_compile_args=[
        *("-std=c++14", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
        *("-fno-fast-math", "-ffp-contract=fast"),
    ],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    optional=True,
)

setup(ext_modules=[native])
