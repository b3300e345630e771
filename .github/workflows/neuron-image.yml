# Builds the image on AWS's Neuron base. With no device, it then runs tests/neuron on the image's own torch-xla and NxD,
# runs the flash kernels in AWS's simulator, and gives the traced graphs to Neuron's compiler. On the TorchNeuron base,
# it simulates the masked kernels, and compiles the native backend's step.
# It has not been run yet.
name: Neuron image
on:
  workflow_dispatch:
    inputs:
      layers:
        description: Layers of the models to compile. The full 32 need a runner with far more memory.
        default: "2"
      runner:
        description: The runner's label
        default: ubuntu-24.04
  push:
    branches: [main]
    paths-ignore: [docs/**, README.md]
  pull_request:
    paths-ignore: [docs/**, README.md]
permissions:
  contents: read
jobs:
  image:
    name: ${{ matrix.task }}
    strategy:
      fail-fast: false
      matrix:
        task: [test, simulate, compile]
    runs-on: ${{ inputs.runner || 'ubuntu-24.04' }}
    timeout-minutes: 300
    defaults:
      run:
        shell: bash  # With pipefail.
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the base image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - run: scripts/image build
      - name: Test on the image's own torch-xla and NxD
        if: matrix.task == 'test'
        # The stand-ins take the place of the packages that need a device.
        run: |
          docker run --rm --shm-size 2g --volume "$PWD:/source" --workdir /source --env REQUIRE_TRAINIUM_TESTS=1 \
            llama-trainer:latest bash -c '
              pip uninstall --yes torch-neuronx libneuronxla neuronx-cc nki &&
              pip install --constraint requirements/neuron-like.txt pytest pytest-timeout &&
              python -m pytest -rs tests/neuron --ignore=tests/neuron/kernel_source'
      - name: Hold the flash kernels' stand-ins to the image's kernels, in AWS's simulator
        if: matrix.task == 'simulate'
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source --env REQUIRE_TRAINIUM_TESTS=1 \
            --env TEST_KERNELS=simulator llama-trainer:latest bash -c '
              pip install --constraint requirements/neuron-like.txt pytest pytest-timeout &&
              python -m pytest -rs tests/neuron/kernel_source/test_stand_ins.py::TestFlashKernels -k "not signatures"'
      - name: Compile the graphs for trn1 and trn2
        if: matrix.task == 'compile'
        env:
          LAYERS: ${{ inputs.layers || '2' }}
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source --env LAYERS llama-trainer:latest bash -c '
            pip install --quiet --constraint requirements/neuron-like.txt pytest >&2 &&
            python -m tests.neuron.compile_graphs --out graphs "model.overrides.num_hidden_layers=$LAYERS"' |
            tee --append "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: matrix.task == 'compile' && !cancelled()
        with:
          name: graphs-and-compiler-logs
          path: |
            graphs/*/*.pb
            graphs/*/*.log
  torch-neuron:
    name: compile the native step for ${{ matrix.chip }}
    strategy:
      fail-fast: false
      matrix:
        chip: [trn2, trn3]
    runs-on: ${{ inputs.runner || 'ubuntu-24.04' }}
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the base image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - run: scripts/image build
        env:
          STACK: native
      - name: Run the masked attention through the image's kernels, in AWS's simulator
        env:
          NEURON_PLATFORM_TARGET_OVERRIDE: ${{ matrix.chip }}
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source --env REQUIRE_TRAINIUM_TESTS=1 \
            --env TEST_KERNELS=simulator --env NKI_PRECISE_FP=1 --env NEURON_PLATFORM_TARGET_OVERRIDE \
            --env TORCH_DEVICE_BACKEND_AUTOLOAD=0 llama-trainer:latest bash -c '
              pip install pytest pytest-timeout &&
              python -m pytest -rs tests/neuron/kernel_source/test_masked_attention.py::TestTorchNeuron'
      - name: Precompile with no device
        # One rank, because AWS does not say whether its collectives start without a device.
        env:
          LAYERS: ${{ inputs.layers || '2' }}
          NEURON_RT_FAKE_INSTANCE_TYPE: ${{ matrix.chip }}.48xlarge
        run: |
          for setting in train.compile=false train.compile=true data.document_mask=true; do
            docker run --rm --env NEURON_RT_FAKE_INSTANCE_TYPE llama-trainer:latest \
              --config llama3.1-8b-trn2-native mode=precompile parallel.procs_per_node=1 parallel.tp=1 \
              "model.overrides.num_hidden_layers=$LAYERS" model.overrides.vocab_size=32064 "$setting"
          done
