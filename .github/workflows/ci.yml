name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - name: Make room for three copies of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache/CodeQL
      - name: Let mmdebstrap build a Debian base without root
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq debian-archive-keyring uidmap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install the image's NxD, from AWS's own index
        run: |
          "$(scripts/setup --neuron-like)/bin/pip" install --no-deps \
            --index-url https://pip.repos.neuron.amazonaws.com neuronx_distributed==0.17.26814
      - run: .ci/run
        env:
          REQUIRE_TRAINIUM_TESTS: "1"
