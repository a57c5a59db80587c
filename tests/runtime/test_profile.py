import json

import pytest
from click.testing import CliRunner
from generation import tiny

import lazulite.core as mx
from lazulite.cli import main


def test_a_profile_counts_what_is_evaluated_inside_it():
    a = mx.ones((64, 32))
    mx.eval(a)
    earlier, compiled = mx.exp(a) + a, mx.compile(lambda x: x @ x.T)
    with mx.profile() as profile:
        mx.eval(earlier, a @ a.T, compiled(a))
        later = mx.sort(a)
    mx.eval(later)

    product = profile.costs["matmul"]
    assert (product.calls, product.bytes) == (2, 2 * (2 * a.nbytes + 64 * 64 * 4))
    assert profile.costs["exp+add"].calls == 1
    assert "sort" not in profile.costs
    seconds = [cost.seconds for cost in profile.costs.values()]
    assert seconds == sorted(seconds, reverse=True)
    assert 0 < sum(seconds) < profile.seconds
    assert all(name in str(profile) for name in profile.costs)
    assert f"{len(seconds) - 1} others" in profile.table(rows=1)


def test_profiles_nest_and_end_with_an_error():
    a = mx.array([1.0, 2.0])
    with mx.profile() as outer:
        mx.eval(mx.exp(a))
        with pytest.raises(KeyError), mx.profile() as inner:
            mx.eval(mx.exp(a))
            raise KeyError
        mx.eval(mx.exp(a))
    with mx.profile() as empty:
        pass
    assert (outer.costs["exp"].calls, inner.costs["exp"].calls, empty.costs) == (3, 1, {})
    assert "total" in empty.table()


def test_a_command_prints_its_profile_to_stderr(tmp_path):
    command = ["generate", "--model", str(tiny.write_model(tmp_path)), "-p", "Hi", "-m", "3"]
    result = CliRunner().invoke(main, [*command, "--json", "--profile"])
    assert json.loads(result.stdout)["tokens"]
    assert "matmul" in result.stderr
    assert "matmul" not in CliRunner().invoke(main, command).stderr
