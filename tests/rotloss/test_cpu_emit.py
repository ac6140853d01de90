"""The generation of LLVM code for the CPU."""

from llvmlite import binding, ir

from rotloss.cpu.code import Code
from rotloss.cpu.emit import emit_interleaved
from rotloss.formula.program import Program, Step


def test_interleaved_copies_read_a_sum_only_after_it_is_computed():
    # The first step of each copy reads the sum that the last step of the previous copy computes.
    inputs = [Step("input", "float32", (), position) for position in range(2)]
    steps = (*inputs, Step("mul", "float32", (0, 1), None), Step("add", "float32", (2, 0), None))
    code, ones = Code("sums"), ir.Constant(ir.VectorType(ir.FloatType(), 4), [1.0] * 4)
    emit_interleaved(code, Program(steps, (3,)), [[ones], [ones]], [ones])
    code.ret_void()
    assert len(code.block.instructions) == 5
    binding.parse_assembly(str(code.module)).verify()
