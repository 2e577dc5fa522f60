# `make env` builds .conda/ from this file; `conda env create -f environment.yml` works too.
name: selftrain-det
channels:
  - conda-forge
dependencies:
  # The solver takes the newest Python that Detectron2 is built for. That build sets torch's version.
  - python>=3.12
  - detectron2 0.6.* cpu*
  - torchvision
  - pycocotools
  - pip
  - pip:
      - --editable .[test]
