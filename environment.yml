# From the repository's root: conda env create --file environment.yml
# Only Python and pip come from conda-forge, so that every way to install gets the same locked versions.
name: traceable-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[peers,telemetry]
