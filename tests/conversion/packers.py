"""Quantized folders as GPTQ, AWQ and the FP8 methods write them, made with NumPy alone.

A packer takes a float32 matrix (outputs, inputs). It gives the arrays that stand for it, by what
takes the place of "weight" in their names, and the values that those hold.
"""

import re
import shutil

import numpy as np
from generation import tiny

import lazulite.core as mx

_EXPONENTS, _MANTISSAS = np.divmod(np.arange(127), 8)
# The numbers of E4M3's codes from 0 to 126, and of E2M1's from 0 to 7.
E4M3 = np.where(_EXPONENTS, (8 + _MANTISSAS) * 2.0 ** (_EXPONENTS - 10), _MANTISSAS * 2.0**-9)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def write_pair(source, root, packer, entry, *, stacks=False, key="quantization_config"):
    """Two copies of a folder: with its blocks' matrices packed, and with their values as floats."""
    packed, plain = {}, {}
    for name, array in mx.load(source / "model.safetensors").items():
        packed[name] = plain[name] = w = np.array(array)
        is_matrix = w.ndim == 2 and name.endswith(".weight") and w.shape[0] % 32 == 0
        is_stack = stacks and w.ndim == 3 and "conv" not in name
        if not (is_matrix or is_stack) or w.shape[-1] % 32 or not re.search(r"\.\d+\.", name):
            continue
        # GPT-2's layers hold (inputs, outputs), and quantizers make linear layers of them.
        turn = np.transpose if re.search(r"\.c_(attn|proj|fc)\.", name) else np.asarray
        parts, values = packer(turn(packed.pop(name)))
        packed |= {_named(name, part): value for part, value in parts.items()}
        plain[name] = turn(values.astype(np.float32))
    for folder, arrays in (("packed", packed), ("plain", plain)):
        save(shutil.copytree(source, root / folder), arrays)
    tiny.edit_json(root / "packed/config.json", **{key: entry})
    return root / "packed", root / "plain"


def save(folder, arrays):
    contiguous = {name: mx.array(np.array(a, order="C")) for name, a in arrays.items()}
    mx.save_safetensors(folder / "model.safetensors", contiguous)


def _named(name, part):
    """A stack of experts may lack the "weight", as in `gate_up_proj_scale_inv`."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    return name + part.removeprefix("weight")


def words(codes, bits):
    """Each row's codes as one stream of bits, from the lowest up, in int32."""
    stream = (codes[..., None].astype(np.int64) >> np.arange(bits) & 1).reshape(len(codes), -1)
    return np.packbits(stream.astype(np.uint8), -1, "little").view(np.int32)


def _on_grids(w, bits, groups, symmetric):
    """Codes, and zeros and float16 scales (outputs, groups), for the group of each column."""
    top, members = 2**bits - 1, [w[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([np.minimum(each.min(1), 0) for each in members], 1)
    high = np.stack([np.maximum(each.max(1), 0) for each in members], 1)
    if symmetric:
        high = np.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).astype(np.float16)
    zeros = np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales)
    if not symmetric:
        # The first version of GPTQ stores one less, so these two are at its edges.
        zeros[0, 0], zeros[1, 0] = 0, top
    codes = np.clip(np.rint(w / scales[:, groups]) + zeros[:, groups], 0, top)
    values = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    return codes.astype(np.int64), zeros.astype(np.int64), scales, values


def _groups(w, size, shuffled=False):
    groups = np.arange(w.shape[1]) // (w.shape[1] if size == -1 else size)
    # Each matrix has its own order, and as with experts that saw no token, some have none.
    seed = int(abs(w[0, 0]) * 1e6)
    return np.random.default_rng(seed).permutation(groups) if shuffled and seed % 4 else groups


def gptq(bits=4, group_size=32, *, sym=False, desc_act=False, checkpoint_format="gptq"):
    def pack(w):
        groups = _groups(w, group_size, desc_act)
        codes, zeros, scales, values = _on_grids(w, bits, groups, sym)
        stored_zeros = (zeros - (checkpoint_format == "gptq")) % 2**bits
        parts = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros.T, bits)}
        return parts | {"scales": scales.T, "g_idx": groups.astype(np.int32)}, values

    entry = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return pack, entry | {"desc_act": desc_act, "checkpoint_format": checkpoint_format}


def awq(group_size=32):
    def interleaved(codes):
        eights = codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return words(eights.reshape(len(eights), -1), 4)

    def pack(w):
        codes, zeros, scales, values = _on_grids(w, 4, _groups(w, group_size), symmetric=False)
        parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return parts, values

    entry = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return pack, entry | {"zero_point": True}


def packed_integers(bits=4, group_size=32, *, symmetric=False, actorder=False):
    """The format `pack-quantized` of compressed-tensors."""

    def pack(w):
        groups = _groups(w, group_size, actorder)
        codes, zeros, scales, values = _on_grids(w, bits, groups, symmetric)
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
        parts["weight_shape"] = np.array(w.shape)
        parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return parts | ({"weight_g_idx": groups.astype(np.int32)} if actorder else {}), values

    weights = {"type": "int", "num_bits": bits, "group_size": group_size, "symmetric": symmetric}
    return pack, compressed("pack-quantized", weights)


def compressed(storage, weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


def nearest(x, levels):
    """The codes, with the sign in their highest bit, and the values."""
    sizes = np.searchsorted((levels[1:] + levels[:-1]) / 2, abs(x))
    sign = 1 << (len(levels) - 1).bit_length()
    return (sizes + sign * (x < 0)).astype(np.uint8), np.copysign(levels[sizes], x)


def fp8(block, ending="_scale_inv", *, powers=False, scale_axes=None):
    """With a scale for each `block` of rows and columns, of which 0 stands for all."""

    def pack(w):
        height, width = (size or whole for size, whole in zip(block, w.shape[-2:], strict=True))
        rows, columns = np.arange(w.shape[-2]) // height, np.arange(w.shape[-1]) // width
        peaks = np.maximum.reduceat(abs(w), np.arange(0, w.shape[-2], height), -2)
        peaks = np.maximum.reduceat(peaks, np.arange(0, w.shape[-1], width), -1)
        scales = (2 ** np.ceil(np.log2(peaks / 448)) if powers else peaks / 448).astype(np.float32)
        each = scales[..., rows, :][..., columns]
        codes, values = nearest(w / each, E4M3)
        stored = scales if scale_axes is None else scales.reshape(scales.shape[:scale_axes])
        return {"weight": codes, f"weight{ending}": stored}, values * each

    return pack


def mxfp4(w):
    """Two codes a byte (..., groups, 16), an exponent for each group, and the values."""
    groups = w.reshape(*w.shape[:-1], -1, 32)
    exponents = np.ceil(np.log2(abs(groups).max(-1, keepdims=True) / 6))
    codes, values = nearest(groups / 2**exponents, E2M1)
    pairs, scales = codes[..., ::2] | codes[..., 1::2] << 4, (exponents + 127).astype(np.uint8)
    return pairs, scales[..., 0], (values * 2**exponents).reshape(w.shape).astype(np.float32)
