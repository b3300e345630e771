name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  tier:
    name: ${{ matrix.tiers }}
    strategy:
      fail-fast: false
      matrix:
        tiers: [lint unit, test, neuron, image, clusters, servers, slurm, soak]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - name: Make room for the copies of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache/CodeQL
      - name: Let mmdebstrap build a Debian base without root
        if: matrix.tiers == 'image' || matrix.tiers == 'clusters'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq debian-archive-keyring uidmap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install the image's NxD, from AWS's own index
        if: matrix.tiers == 'neuron'
        run: |
          "$(scripts/setup --neuron-like)/bin/pip" install --no-deps \
            --index-url https://pip.repos.neuron.amazonaws.com neuronx_distributed==0.17.26814
      - name: Install micromamba, which brings the servers
        if: matrix.tiers == 'servers'
        uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ matrix.tiers }}
        if: matrix.tiers != 'slurm' && matrix.tiers != 'servers'
        env:
          REQUIRE_TRAINIUM_TESTS: "1"
          # These need AWS's kernel source, which is in no package. The image's workflow runs the kernels instead.
          PYTEST_ADDOPTS: --ignore=tests/neuron/kernel_source
      - name: Run the tiers that need root
        if: matrix.tiers == 'slurm' || matrix.tiers == 'servers'
        run: sudo env "PATH=$PATH" .ci/run ${{ matrix.tiers }}
