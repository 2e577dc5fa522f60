"""Create the conda environment of environment.yml on a machine that has no conda.

`make env` runs this with py-rattler and PyYAML on the path.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


def _preload_libstdcxx(prefix: Path) -> None:
    """A PyPI wheel imported before torch would load the system libstdc++, which may be too old."""
    if (library := prefix / "lib" / "libstdc++.so.6").exists():
        site_packages = next(prefix.glob("lib/python3.*/site-packages"))
        line = f"import ctypes; ctypes.CDLL({str(library)!r})\n"
        (site_packages / "own_libstdcxx.pth").write_text(line)


async def create_environment(environment_file: Path, prefix: Path) -> None:
    """Install the file's conda packages into `prefix`, then its pip packages."""
    environment = yaml.safe_load(environment_file.read_text())
    *conda_specs, pip_section = environment["dependencies"]
    records = await rattler.solve(
        environment["channels"], conda_specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
    _preload_libstdcxx(prefix)
    requirements = [argument for line in pip_section["pip"] for argument in line.split()]
    subprocess.run(
        [prefix / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements],
        cwd=environment_file.parent,
        check=True,
    )


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))
