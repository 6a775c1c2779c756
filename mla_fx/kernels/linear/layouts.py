"""Which thread holds which element in the pipelined kernel, and where it lies in shared memory.

A linear layout lists what each bit of a register, lane or warp number adds to the coordinates.
Tensor cores give lane 4 * g + t a part of weight rows g and g + 8, and of activation row g.

With `mma.sync` both operands come from registers, so any order of K will do if they agree on it.
Lane t then takes a whole block: one 16-byte load and one scale. Warps take slices of four blocks.
With `wgmma` the activations stay in shared memory in K's own order. Lane t then needs byte t of
every word, and each warp takes all of K.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _bits(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def copying(width: int, vector: int, warps: int) -> Any:
    """For copies from global memory: neighbouring lanes read neighbouring vectors of a row."""
    lanes = min(32, width // vector)
    across = min(warps, width // vector // lanes)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def weights(columns: int, blocks: int, words: int, warps: int, wgmma: bool) -> Any:
    """For [columns, blocks * words]: four words a block for the codes, and one for the scales."""
    slices = 1 if wgmma else blocks // 4
    stacked = 16 * warps // slices
    registers = [[0, i] for i in _bits(1, blocks * words if wgmma else words)]
    registers += [[i, 0] for i in (8, *_bits(stacked, columns))]
    quad = [[0, 0], [0, 0]] if wgmma else [[0, words], [0, 2 * words]]
    warp = [[i, 0] for i in _bits(16, stacked)] + [[0, 4 * words * i] for i in _bits(1, slices)]
    lanes = [*quad, [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warp, [], [columns, blocks * words])


@gluon.constexpr_function
def code_bytes(columns: int, blocks: int, warps: int, wgmma: bool) -> Any:
    """For [columns, blocks, 4 words, 4 bytes]: `weights`, with a place for each byte."""
    words = weights(columns, blocks, 4, warps, wgmma)
    registers, lanes, warp = (
        [[column, word // 4, word % 4, 0] for column, word in bases]
        for bases in (words.reg_bases, words.lane_bases, words.warp_bases)
    )
    byte = [[0, 0, 0, 1], [0, 0, 0, 2]]
    registers, lanes = (registers, byte + lanes[2:]) if wgmma else (byte + registers, lanes)
    return gl.DistributedLinearLayout(registers, lanes, warp, [], [columns, blocks, 4, 4])


@gluon.constexpr_function
def scale_row() -> Any:
    """For the specialized kernel's [1, 64 columns]: a quad of lanes shares a word of scales."""
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout([[0, 8]], lanes, [[0, 16], [0, 32]], [], [1, 64])


@gluon.constexpr_function
def activations(rows: int, blocks: int, warps: int) -> Any:
    """For [rows, 32 * blocks], to go with `mma.sync`."""
    slices = blocks // 4
    registers = [[0, i] for i in _bits(1, 32)] + [[i, 0] for i in _bits(8, rows)]
    lanes = [[0, 32], [0, 64], [1, 0], [2, 0], [4, 0]]
    warp = [[0, 0] for _ in _bits(slices, warps)] + [[0, 128 * i] for i in _bits(1, slices)]
    return gl.DistributedLinearLayout(registers, lanes, warp, [], [rows, 32 * blocks])


@gluon.constexpr_function
def accumulator(rows: int, blocks: int, warps: int, wgmma: bool) -> Any:
    if wgmma:
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 16])
    return gl.NVMMADistributedLayout([2, 0], [blocks // 4, warps * 4 // blocks, 1], [1, 16, 8])


@gluon.constexpr_function
def slices_together(slices: int, columns: int, rows: int, warps: int, pairs: bool) -> Any:
    """For [slices, columns, rows]: a thread holds all slices of its neighbouring columns."""
    vector = max(1 + pairs, min(4, rows * columns // (32 * warps)))
    lanes = min(32, columns // vector)
    return gl.BlockedLayout([slices, vector, 1], [1, lanes, 32 // lanes], [1, 1, warps], [1, 2, 0])


@gluon.constexpr_function
def results(columns: int, warps: int) -> Any:
    """For [columns, rows] after `wgmma`: a thread writes four neighbouring columns."""
    lanes = min(32, columns // 4)
    across = columns // 4 // lanes
    return gl.BlockedLayout([4, 1], [lanes, 32 // lanes], [across, warps // across], [0, 1])


@gluon.constexpr_function
def gated(results: Any) -> Any:
    """For what is left of the results once each pair of columns has become one."""
    blocked = getattr(results, "parent", results)
    lanes, warps = blocked.threads_per_warp[-2:], blocked.warps_per_cta[-2:]
    return gl.BlockedLayout([blocked.size_per_thread[-2] // 2, 1], lanes, warps, [0, 1])


# In shared memory, each swizzle spreads the lanes of one load over all the banks.


@gluon.constexpr_function
def shared_codes(blocks: int, wgmma: bool) -> Any:
    if wgmma:
        return gl.SwizzledSharedLayout(4, max(1, 8 // blocks), min(blocks, 8), [1, 0])
    return gl.SwizzledSharedLayout(16, 1, min(blocks // 4, 2), [1, 0])


@gluon.constexpr_function
def shared_scales(words: int, run: int) -> Any:
    """A quad of lanes reads `run` neighbouring words."""
    return gl.SwizzledSharedLayout(run, max(1, 32 // words), min(words // run, 8), [1, 0])


@gluon.constexpr_function
def shared_activations(rows: int, blocks: int, wgmma: bool) -> Any:
    if wgmma:
        return gl.NVMMASharedLayout(128, 16)
    along_k = [[0, 64 + 8 if i == 64 else i] for i in _bits(1, 32 * blocks)]
    return gl.SharedLinearLayout([*along_k, [1, 16], *([i, 0] for i in _bits(2, rows))])
