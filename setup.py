"""Ships the top-level configs/ directory inside the package; the metadata is in setup.cfg."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["selftrain_det*"]), "selftrain_det.configs"],
    package_dir={"selftrain_det.configs": "configs"},
    package_data={"selftrain_det.configs": ["**/*.yaml"], "": ["py.typed", "templates/*"]},
)
