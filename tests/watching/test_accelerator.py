import json
import subprocess
import sys

import numpy as np
import pytest
from torch.utils import backend_registration

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch cannot simulate a device",
)
def test_a_device_without_float64_is_read_no_more_often_for_more_layers(pytestconfig):
    command = [sys.executable, "-m", "tests.watching.accelerator"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, "Activation Lab" in done.stderr) == (0, False), done.stderr
    on_cpu, shallow, deep = json.loads(done.stdout)
    assert shallow["steps"] == on_cpu["steps"] == deep["steps"] and shallow["steps"][-1] == 12
    np.testing.assert_allclose(shallow["measures"], on_cpu["measures"], rtol=1e-4)
    assert 0 < deep["reads"] <= shallow["reads"]
