"""The wheel, installed in a virtual environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from docs.generate import ROOT, load_commands


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """A directory with the wheel and env/, which has it installed and reuses the dependencies."""
    install_directory = tmp_path_factory.mktemp("install")
    for name in ("dia_tools", "man"):
        shutil.copytree(ROOT / name, install_directory / "source" / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, install_directory / "source")
    build_command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o.", "source"]
    subprocess.run(build_command, cwd=install_directory, check=True)
    shutil.rmtree(install_directory / "source")
    venv.create(install_directory / "env", symlinks=True)
    install_command = [sys.executable, "-m", "pip", "--python", install_directory / "env"]
    options = ["install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install_command, *options, *install_directory.glob("*.whl")], check=True)
    # A directory in a .pth file adds its packages, but not its editable install of the checkout.
    (packages,) = install_directory.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return install_directory


def run_installed(install_directory, line):
    excluded_variables = ("PYTHONPATH", "MANPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {
        name: value for name, value in os.environ.items() if name not in excluded_variables
    }
    environment["PATH"] = f"{install_directory / 'env/bin'}{os.pathsep}{os.defpath}"
    arguments = ["bash", "-o", "pipefail", "-ec", line]
    result = subprocess.run(
        arguments, cwd=install_directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_wheel_contains_every_package_file(install_directory):
    files = [p for p in (ROOT / "dia_tools").rglob("*") if p.is_file() and p.suffix != ".pyc"]
    with zipfile.ZipFile(*install_directory.glob("*.whl")) as wheel:
        assert {str(path.relative_to(ROOT)) for path in files} <= set(wheel.namelist())


def test_installed_commands_print_versions(install_directory):
    assert run_installed(
        install_directory, "python -c 'import dia_tools; print(dia_tools.__file__)'"
    ).startswith(str(install_directory))
    versions = run_installed(
        install_directory, "; ".join(f"{name} --version" for name in load_commands())
    )
    assert [line.split()[0] for line in versions.splitlines()] == list(load_commands())


def test_installed_pipeline_classifies_with_bundled_model(install_directory):
    line = """dia-simulate -o . --size 160 --seed 1
        dia-subtract ref.fits new.fits | dia-detect | dia-features | dia-classify |
        dia-score --truth truth.csv"""
    names, values = (row.split(",") for row in run_installed(install_directory, line).splitlines())
    assert int(values[names.index("tp")]) > 0


@pytest.mark.skipif(not shutil.which("man", path=os.defpath), reason="needs man")
def test_installed_man_pages_are_found(install_directory):
    assert "--method" in run_installed(install_directory, "man dia-subtract")
