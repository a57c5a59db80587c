"""mlx-lm's recurrences run on our kernels. test_mlx_lm.py compares their results with MLX's."""

import subprocess
import sys

_COUNTED = """
import mlx.core as mx
from lazulite import _native
from mlx_lm.models import gated_delta, ssm

x, steps, heads = mx.ones((1, 5, 2, 4)), mx.ones((1, 5, 2)), mx.ones(2)
for y, state in (
    gated_delta.gated_delta_update(x, x, x, steps, steps, heads, heads),
    ssm.ssm_update(x, heads, x, x, heads, steps, heads),
    ssm.ssm_update(x, heads, x, x, heads, steps, heads, mask=mx.ones((1, 5), mx.bool_)),
):
    print(sum(node.op == "recurrence" for node in _native.tape([y, state])))
"""
_OTHER_RELEASE = "from mlx_lm.models.ssm import ssm_attn; print(ssm_attn(7))"


def output(program, cwd=None):
    command = [sys.executable, "-m", "lazulite.compat", "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=cwd).stdout


def test_each_is_one_kernel_but_for_padded_mamba(reference):
    reference("mlx.core")
    assert output(_COUNTED).split() == ["1", "1", "0"]


def test_a_function_with_other_parameters_is_left_alone(tmp_path):
    models = tmp_path / "mlx_lm/models"
    models.mkdir(parents=True)
    (models.parent / "__init__.py").touch()
    (models / "ssm.py").write_text("def ssm_attn(x): return x + 1")
    assert output(_OTHER_RELEASE, tmp_path) == "8\n"
