"""Running a long program over a batch of vectors, as a series of short loops.

A formula is mostly one long chain of dependent instructions. In a single loop, the processor cannot look far
enough ahead to start on the next vector, so it spends much of its time waiting. It can overlap the iterations
of a short loop. The values that pass from one loop to the next stay in the first-level cache.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from llvmlite import ir

from rotloss.cpu.code import Code, Scalar
from rotloss.cpu.emit import emit_step, unconditional_steps
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundles
from rotloss.formula.program import Program

# A stage ends when its longest chain takes this many cycles, or when it has this many steps.
_MAX_LATENCY, _MAX_STEPS = 45, 200
_LATENCIES = {"div": 11, "sqrt": 16, "cast": 5, "neg": 0, "bits": 0}  # Other steps take about 2 cycles.


def batch_capacity(program: Program) -> int:
    """Return the most vectors in a batch.

    More than eight would overflow the first-level cache. A long program gets fewer, which limits its stack.
    """
    return max(1, min(8, 16_000 // len(program.steps)))


def _cut(program: Program, positions: list[int]) -> list[list[int]]:
    """Cut a sequence of steps into stages."""
    stages: list[list[int]] = [[]]
    ready_at: dict[int, int] = {}
    for position in positions:
        step = program.steps[position]
        latency = _LATENCIES.get(step.name, 2)
        start = max((ready_at.get(operand, 0) for operand in step.operands), default=0)
        if start + latency > _MAX_LATENCY or len(stages[-1]) == _MAX_STEPS:
            stages.append([])
            ready_at, start = {}, 0
        ready_at[position] = start + latency
        stages[-1].append(position)
    return stages


def _reads(program: Program, stage: list[int], stored: set[int]) -> list[int]:
    """Return the values that a stage reads from earlier stages, including those that its branches read."""
    seen, pending = set(stage), list(stage)
    reads: list[int] = []
    while pending:
        for operand in program.steps[pending.pop()].operands:
            if operand not in seen:
                seen.add(operand)
                (reads if operand in stored else pending).append(operand)
    return reads


def emit_in_stages(
    code: Code,
    program: Program,
    inputs: Sequence[ir.Value | Bundles],
    count: Scalar,
    prefetches: Sequence[Callable[[Scalar], None]] = (),
) -> list[Bundles]:
    """Generate the loops that run a program on the first `count` vectors of a batch.

    Args:
        code: The function that is being generated.
        program: The program.
        inputs: For each input, either an array of `batch_capacity(program)` vectors, which may be
            overwritten, or one vector that the whole batch shares.
            Steps that depend only on shared vectors are computed once.
        count: The number of vectors in the batch.
        prefetches: Functions of a vector's index. They are spread evenly over the loops.

    Returns:
        One array of vectors per output.
    """
    arrays = {i: x for i, x in enumerate(inputs) if isinstance(x, Bundles)}
    shared = {i: x for i, x in enumerate(inputs) if i not in arrays}
    varying = []
    for position in unconditional_steps(program):
        if position in arrays:
            continue
        if all(operand in shared for operand in program.steps[position].operands):
            emit_step(code, program, position, shared, LANES)
        else:
            varying.append(position)
    stages = _cut(program, varying)
    stages[-1] += [position for position in dict.fromkeys(program.outputs) if position in shared]
    stored = {*arrays, *varying}
    reads = [_reads(program, stage, stored) for stage in stages]
    last_reader = {position: number for number, positions in enumerate(reads) for position in positions}
    last_reader |= dict.fromkeys(program.outputs, len(stages))

    capacity = batch_capacity(program)
    # A batch of one vector needs no loops, hundreds of which would take LLVM a minute. Its index is 0, but
    # LLVM must not know that, or it would spend seconds on keeping the arrays in registers.
    only_index = code.maximum(count - 1, 0)
    free_arrays: dict[ir.Type, list[Bundles]] = defaultdict(list)
    for number, stage in enumerate(stages):
        with code.for_(0, count) if capacity > 1 else nullcontext(only_index) as index:
            for prefetch in prefetches[number :: len(stages)]:
                prefetch(index)
            values = shared | {position: arrays[position][index][0] for position in reads[number]}
            for position in stage:
                value = emit_step(code, program, position, values, LANES)
                if position in last_reader:
                    free = free_arrays[value.type]
                    arrays[position] = free.pop() if free else Bundles(code, [value.type], capacity)
                    arrays[position][index] = [value]
        for position in reads[number]:
            if last_reader[position] == number:
                free_arrays[arrays[position].types[0]].append(arrays[position])
    return [arrays[position] for position in program.outputs]
