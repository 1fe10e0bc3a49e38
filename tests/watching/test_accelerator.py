import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils import backend_registration

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch cannot simulate a device",
)
def test_a_device_without_float64_is_read_no_more_often_for_more_layers():
    script = Path(__file__).with_name("accelerator.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, "Activation Lab" in done.stderr) == (0, False), done.stderr
    on_cpu, shallow, deep = json.loads(done.stdout)
    assert shallow["steps"] == on_cpu["steps"] == deep["steps"] and shallow["steps"][-1] == 12
    np.testing.assert_allclose(shallow["measures"], on_cpu["measures"], rtol=1e-4)
    assert 0 < deep["reads"] <= shallow["reads"]
