"""From an sdist to an installed package, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["csrc", "glu_ext", "reference"]
FILES = ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"]
pytestmark = pytest.mark.slow


def python(*arguments, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=inherited | {k: str(v) for k, v in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def install(source, target, mode):
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", target]
    return python("-m", "pip", "install", *options, source, cwd=target.parent, GLU_EXT_BUILD=mode)


def use(site, code, cwd):
    """Run `code` on the package in `site`. With no .pth files, an editable install stays out."""
    path = f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"
    code = f"import torch, glu_ext; x = glu_ext.bilinear(*torch.full((2,), 3.0)); {code}"
    return python("-S", "-c", code, cwd=cwd, PYTHONPATH=path).stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in SOURCES:
        unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=unbuilt)
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder


def test_an_sdist_installs_with_its_kernels(checkout, tmp_path):
    make = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    done = python("-c", make, cwd=checkout)
    assert done.returncode == 0, done.stdout
    site = tmp_path / "site"
    done = install(next(checkout.glob("dist/*.tar.gz")), site, "cpu")
    assert done.returncode == 0, done.stdout

    code = "print(glu_ext._C.__file__, x, glu_ext._C.launches(), glu_ext.build_info().cuda_archs)"
    # In the checkout, Python imports the sources there, and they find the installed kernels.
    for folder in (tmp_path, checkout):
        said = use(site, code, folder)
        assert said.startswith(str(site)) and said.endswith(" tensor(9.) 1 ()\n"), said


def test_only_none_skips_the_extension(checkout, tmp_path):
    for path in checkout.glob("csrc/**/*.cpp"):
        path.write_text("#error broken on purpose\n")
    done = install(checkout, tmp_path / "failed", "cpu")
    assert done.returncode != 0 and "broken on purpose" in done.stdout

    assert "GLU_EXT_BUILD must be" in install(checkout, tmp_path / "typo", "no").stdout

    done = install(checkout, tmp_path / "site", "none")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "site/glu_ext/reference/gating.py").exists()
    assert not list(tmp_path.glob("site/**/*.so"))

    said = use(tmp_path / "site", "print(glu_ext.bilinear(x, x), glu_ext.build_info())", tmp_path)
    assert said.count("without its compiled extension") == 1 and "pip install" in said
    assert "tensor(81.) BuildInfo(cpu_isa=None, cpu_isas=(), cuda_archs=()" in said
