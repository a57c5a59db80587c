"""Every family that GGUF has, in llama.cpp's types: by a preset, and calibrated within a budget."""

import pytest
from generation import tiny
from models import families, peers
from models.families import FIRSTS, NOT_IN_GGUF, VARIANTS, error, load, logits

from lazulite.convert import convert, sensitivity


@pytest.mark.parametrize("name", [name for name in FIRSTS if name not in NOT_IN_GGUF])
def test_llama_cpp_runs_it(name, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "TOKENS", 512)
    folder = families.write_model(tmp_path / "model", VARIANTS[name])
    (text := tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS * 7))
    exact, file = logits(load(folder)[0]), tmp_path / "model.gguf"
    for options in ({"quantize": "q5_k_m"}, {"bits_per_weight": 8.25, "calibrate": text}):
        bits = convert(folder, file, force=True, **options).bits_per_weight
        assert 0 < error(peers.llama_cpp_logits(reference, file), exact) < 0.35
    assert 8 < bits <= 8.25
