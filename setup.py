"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

native = Path("src/inproc_llm/engine/ops/cpu/native")

setup(
    ext_modules=[
        Extension(
            "inproc_llm.engine.ops.cpu._native",
            sources=sorted(path.as_posix() for path in native.glob("*.c")),
            depends=sorted(path.as_posix() for path in native.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # Contraction would round the same sum differently in different tiles.
            extra_compile_args=[
                *("-O2", "-g0", "-std=gnu11", "-pthread", "-fvisibility=hidden"),
                *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
            ],
            libraries=["m", "pthread"],
            # Without a compiler the package still installs, and runs on the reference ops.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
