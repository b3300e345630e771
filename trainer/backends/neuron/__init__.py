"""torch-xla and neuronx-distributed (NxD), on Trainium. Nothing outside this package imports either."""

import sys

# NxD 2.28 imports its training library where that is installed, as in AWS's image, and with it all of NeMo. Training
# needs neither, NeMo replaces the warning handler, and NxD survives no failure of theirs but an ImportError.
sys.modules.setdefault("neuronx_distributed_training", None)  # type: ignore[arg-type]
