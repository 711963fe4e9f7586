"""Builds the CPU kernel libraries. Everything else about the package is in pyproject.toml."""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

build = runpy.run_path("lowprec/kernels/cpu/build.py")
PACKAGE = "lowprec.kernels.cpu"


class BuildKernels(build_ext):
    """Plain shared libraries. One that fails to build is left out, and `tune doctor` says what is missing."""

    def get_ext_filename(self, fullname):
        *package, isa = fullname.split(".")
        return str(Path(*package, build["library_name"](isa)))

    def build_extension(self, extension):
        compiler = build["find_compiler"]()
        if compiler is None:
            raise CompileError("no C++ compiler was found, so lowprec will use its slower plain-torch kernels")
        flags = build["ISA_FLAGS"][extension.name.rpartition(".")[2]]
        try:
            build["compile_library"](compiler, flags, Path(self.get_ext_fullpath(extension.name)))
        except subprocess.CalledProcessError as error:
            raise CompileError(str(error)) from error


class AnyPythonWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


optional = os.environ.get("CIBUILDWHEEL") != "1"  # a published wheel must hold every library
setup(
    packages=[*find_packages(include=["lowprec", "lowprec.*"]), "lowprec.recipes", "lowprec.configs"],
    package_dir={"lowprec": "lowprec", "lowprec.recipes": "recipes", "lowprec.configs": "configs"},
    package_data={
        "lowprec": ["py.typed"],
        "lowprec.cli": ["keys.tsv"],
        "lowprec.scoring": ["report.html"],
        "lowprec.configs": ["*.yaml", "*.jsonl"],
    },
    include_package_data=False,
    ext_modules=[Extension(f"{PACKAGE}.{isa}", [], optional=optional) for isa in build["host_isas"]()],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
