"""The values that an engine's loaded layer stands for, from its own parameters and with no code of qconvert's."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
PAIRS = torch.stack((E2M1[torch.arange(256) & 15], E2M1[torch.arange(256) >> 4]), 1)
BAND = 32  # rows that are judged together, so that one wrong part of a fused layer shows


def _floats(tensor):
    """By a table for FP8, which torch converts slowly."""
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return torch.arange(256).byte().view(tensor.dtype).float()[tensor.view(torch.uint8).int()]
    return tensor.float()


def _fields(words, bits):
    """Offset-binary integers, packed from the low bits along the last axis."""
    fields = words.contiguous().view(torch.uint8)
    fields = fields if bits == 8 else torch.stack((fields & 15, fields >> 4), -1).flatten(-2)
    return fields.float() - (1 << bits - 1)


def _codes(data, columns):
    if data.dtype == torch.uint8:
        return PAIRS[data.int()].flatten(-2), 4
    if data.dtype == torch.int32:
        bits = 8 if data.shape[-1] * 4 >= columns else 4
        return _fields(data, bits), bits
    return _floats(data), 8


def _spread(grid, codes, parts):
    """A number for each code."""
    *batch, rows, columns = codes.shape
    grid = grid.reshape(*batch, -1, 1) if grid.ndim < codes.ndim else grid
    grid = grid.flatten(-3) if grid.ndim > codes.ndim else grid
    down, across = grid.shape[-2:]
    if across == 1 and down == len(parts):
        grid = grid.repeat_interleave(torch.tensor(parts), -2)
    elif down != rows:
        grid = grid.repeat_interleave(128 if down > 1 else rows, -2)[..., :rows, :]
    width = next(width for width in (16, 32, 64, 128, columns) if -(-columns // width) <= across)
    return grid if across == 1 else grid.repeat_interleave(width, -1)[..., :columns]


def decode(held, stem, parts, columns):
    """`held` has a layer's parameters by name, and `stem` is that of the unquantized one, such as `w13_weight`.

    `parts` are the heights of the layers that were fused, or their number if they are alike.
    """

    def first(*endings):
        return next((held[stem + ending] for ending in endings if stem + ending in held), None)

    data, scale, zeros = first("_packed", ""), first("_scale", "_scale_inv"), first("_zero_point")
    if data.ndim == 3 and data.dtype == torch.int32 and scale.shape[-1] == data.shape[-1]:
        # SGLang holds packed experts with their inputs down the rows.
        data, scale, zeros = data.mT, scale.mT, zeros if zeros is None else zeros.mT
    codes, bits = _codes(data, columns)
    parts = [codes.shape[-2] // parts] * parts if isinstance(parts, int) else parts
    if zeros is not None and zeros.dtype == torch.int32:
        codes = codes - _spread(_fields(zeros.mT, bits).mT[..., : codes.shape[-2], :], codes, parts)
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    values = codes * _spread(_floats(scale), codes, parts)
    if (outer := first("_global_scale", "_scale_2")) is not None:
        # One global scale serves a whole fused layer: the largest, or for experts the gate's.
        outer = outer.reshape(len(outer), -1)[:, :1, None] if codes.ndim == 3 else outer.max()
        values = values / outer if f"{stem}_global_scale" in held else values * outer
    return values


def cropped(found, expected):
    """Kernels may pad either of them."""
    rows, columns = map(min, found.shape[-2:], expected.shape[-2:])
    return found[..., :rows, :columns], expected[..., :rows, :columns]


def error_of(found, expected):
    """The worst relative error of any band of rows."""
    found, expected, rows = found.float(), expected.float(), found.shape[-2]
    squares = torch.stack(((found - expected).square().sum(-1), expected.square().sum(-1)))
    errors, sizes = torch.nn.functional.pad(squares, (0, -rows % BAND)).unflatten(-1, (-1, BAND)).sum(-1)
    return (errors / (sizes + 1e-20)).max().sqrt().nan_to_num(torch.inf).item()
