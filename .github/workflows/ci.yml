name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # These runners have no cache, so a whole run leaves out the last two stages.
        stages: ["", tsan fuzz]
    steps:
      - uses: actions/checkout@v4
        with:
          # The wire contract is compared with its history.
          fetch-depth: 0
          persist-credentials: false
      # The checkout belongs to another user than the container's root, so Git must be told to trust it.
      - run: >-
          docker run --rm --volume "$PWD:/src"
          --env GIT_CONFIG_COUNT=1 --env GIT_CONFIG_KEY_0=safe.directory --env GIT_CONFIG_VALUE_0=/src
          --user root mambaorg/micromamba:debian12-slim /src/.ci/run ${{ matrix.stages }}
