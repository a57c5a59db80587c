import numpy as np
import pytest
import scipy.fft

import lazulite.core as mx

NAMES = [kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n")]
NORMS = ["backward", "ortho", "forward"]


def signal(rng, shape, complex):
    a = rng.normal(size=shape).astype(np.float32)
    return a + 1j * rng.normal(size=shape).astype(np.float32) if complex else a


def cases(name, count):
    """Random inputs and arguments, with odd and even lengths that cut and pad."""
    rng = np.random.default_rng(NAMES.index(name))
    for case in range(count):
        a = signal(rng, rng.integers(2, 8, 3), not name.startswith("r") and case % 4)
        rank = {"t": 1, "2": 2, "n": rng.integers(1, 4)}[name[-1]]
        axes = (rng.permutation(3)[:rank] - 3 * rng.integers(0, 2, rank)).tolist()
        sizes = rng.integers(1, 10, rank).tolist() if case % 2 else None
        arguments = (sizes and sizes[0], axes[0]) if name[-1] == "t" else (sizes, axes)
        yield rng, a, (*arguments, NORMS[case % 3])


def assert_close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=3e-6 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("name", NAMES)
def test_values_match_scipy(name):
    for _, a, arguments in cases(name, 12):
        got = getattr(mx.fft, name)(mx.array(a[::-1])[::-1], *arguments)
        assert got.dtype is (mx.float32 if name.startswith("ir") else mx.complex64)
        assert_close(got, getattr(scipy.fft, name)(a * np.float64(1), *arguments))


def test_a_prime_length_matches_the_definition():
    a, steps = signal(np.random.default_rng(0), 257, True), np.arange(257)
    assert_close(mx.fft.fft(mx.array(a)), np.exp(-2j * np.pi * np.outer(steps, steps) / 257) @ a)


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_are_the_transform_and_its_adjoint(name):
    for rng, a, arguments in cases(name, 12):

        def transform(x, arguments=arguments):
            return getattr(mx.fft, name)(x, *arguments)

        def pull_back(cotangent, a=a):
            return mx.vjp(transform, [mx.array(a)], [cotangent])[1][0]

        tangent = mx.array(signal(rng, a.shape, np.iscomplexobj(a)))
        (y,), (dy,) = mx.jvp(transform, [mx.array(a)], [tangent])
        assert_close(dy, np.array(transform(tangent)))
        cotangent = mx.array(signal(rng, y.shape, y.dtype is mx.complex64))
        pulled = pull_back(cotangent)
        assert pulled.dtype is tangent.dtype
        error = np.vdot(cotangent, dy).real - np.vdot(pulled, tangent).real
        assert abs(error) < 2e-6 * np.linalg.norm(cotangent) * np.linalg.norm(dy)
        # The adjoint of the adjoint is the transform again.
        assert_close(mx.vjp(pull_back, [cotangent], [tangent])[1][0], np.array(dy))


@pytest.mark.parametrize("name", NAMES)
def test_vmap_and_compile_change_nothing(name):
    for rng, a, arguments in cases(name, 2):

        def transform(x, arguments=arguments):
            return getattr(mx.fft, name)(x, *arguments)

        batch = mx.array(signal(rng, (*a.shape, 2), np.iscomplexobj(a)))
        expected = np.stack([transform(batch[..., i]) for i in range(2)])
        assert_close(mx.vmap(transform, 3)(batch), expected)
        assert_close(mx.compile(transform)(batch[..., 1]), expected[1])


def test_a_shapeless_compilation_follows_the_length():
    round_trip = mx.compile(lambda x: mx.fft.irfft(mx.fft.rfft(x)), shapeless=True)
    for length in (4, 10):
        assert_close(round_trip(mx.arange(float(length))), np.arange(length))


def test_edge_inputs():
    assert mx.fft.fft(mx.zeros((0, 3))).shape == (0, 3)
    assert mx.fft.fft(mx.zeros(0), 2).tolist() == [0, 0]
    assert mx.fft.fftn(mx.arange(3), axes=[]).tolist() == [0, 1, 2]
    assert mx.fft.rfft(mx.array([1 + 5j, 2 - 1j])).tolist() == [3, -1]
    for dtype in (mx.bool_, mx.int8, mx.bfloat16, mx.float64):
        assert mx.fft.rfft(mx.ones(4, dtype)).tolist() == [4, 0, 0]


def test_frequencies_and_shifts_match_numpy():
    for n in (1, 2, 7, 10):
        assert_close(mx.fft.fftfreq(n, 0.3), np.fft.fftfreq(n, 0.3))
        assert_close(mx.fft.rfftfreq(n, -2), np.fft.rfftfreq(n, -2))
    a = np.arange(60).reshape(3, 4, 5)
    for axes in (None, -1, (0, 2)):
        np.testing.assert_array_equal(mx.fft.fftshift(mx.array(a), axes), np.fft.fftshift(a, axes))
        np.testing.assert_array_equal(
            mx.fft.ifftshift(mx.array(a), axes), np.fft.ifftshift(a, axes)
        )


SHORT_TIME = [
    {"n_fft": 16},
    {"n_fft": 15, "hop_length": 4, "norm": "ortho"},
    {"n_fft": 16, "win_length": 11, "onesided": False},
    {"n_fft": 8, "hop_length": 7, "center": False},
]


@pytest.mark.parametrize("options", SHORT_TIME)
def test_istft_undoes_stft(options):
    a = signal(np.random.default_rng(0), (2, 3, 50), False)
    window = mx.hamming(options.get("win_length", options["n_fft"]))
    spectra = mx.fft.stft(mx.array(a), window=window, **options)
    np.testing.assert_allclose(
        mx.fft.istft(spectra, window=window, length=50, **options), a, atol=2e-5
    )


@pytest.mark.parametrize("options", SHORT_TIME)
def test_short_time_transforms_match_mlx(reference, options):
    mlx = reference("mlx.core")
    a = signal(np.random.default_rng(0), (2, 50), False)
    for mode in ("reflect", "edge", "constant"):
        expected = np.array(mlx.fft.stft(mlx.array(a), pad_mode=mode, **options))
        assert_close(mx.fft.stft(mx.array(a), pad_mode=mode, **options), expected)
    spectra = signal(np.random.default_rng(1), expected.shape, True)
    for length in (None, 20, 70):
        expected = np.array(mlx.fft.istft(mlx.array(spectra), length=length, **options))
        assert_close(mx.fft.istft(mx.array(spectra), length=length, **options), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: mx.fft.fft(a, 0), ValueError, "at least 1"),
        (lambda a: mx.fft.irfft(a[:, :1]), ValueError, "at least 1"),
        (lambda a: mx.fft.fft(a, axis=2), IndexError, "out of range"),
        (lambda a: mx.fft.fftn(a[0, 0]), ValueError, "scalar"),
        (lambda a: mx.fft.fftn(a, axes=(0, -2)), ValueError, "twice"),
        (lambda a: mx.fft.fftn(a, (2, 2)), ValueError, "Pass the axes"),
        (lambda a: mx.fft.fft2(a, (2,)), ValueError, "1 sizes for 2 axes"),
        (lambda a: mx.fft.fft(a, norm="unit"), ValueError, "ortho"),
        (lambda a: mx.fft.fftshift(a, 2), IndexError, "out of range"),
        (lambda a: mx.fft.fftfreq(0), ValueError, "at least 1"),
        (lambda a: mx.fft.rfftfreq(4, 0), ValueError, "spacing"),
        (lambda a: mx.fft.stft(a, 8, center=False), ValueError, "fill a frame"),
        (lambda a: mx.fft.stft(a, 4, window=mx.ones(5)), ValueError, "at most"),
        (lambda a: mx.fft.istft(a[0]), ValueError, "frames"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(mx.ones((3, 4)))
