import subprocess
import sys

import pytest
import torch
from torch.utils import backend_registration

from tests.helpers import ROOT


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA tests run on the real GPU")
@pytest.mark.skipif(
    torch.version.cuda is None or not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot host the simulated GPU",
)
def test_the_cuda_tests_pass_on_the_simulated_gpu():
    command = ["pytest", "-q", "-p", "tests.gpu.simulated", "-p", "no:cacheprovider", "tests/gpu/test_cuda.py"]
    done = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True)
    summary = done.stdout.splitlines()[-1:]
    assert done.returncode == 0 and "skipped" not in summary[0], done.stdout[-5000:] + done.stderr[-2000:]
