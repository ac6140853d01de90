"""Compiling LLVM modules for this processor, and loading the object code into this process."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from rotloss.backends import compilation
from rotloss.cpu import cache as disk_cache
from rotloss.formula.program import digest


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # On some platforms, LLVM knows only the processor's name.
        return ""


PROCESSOR, FEATURES = llvm.get_host_cpu_name(), _host_features()
LANES = 16 if "+avx512f" in FEATURES else 8  # The number of elements in a vector.

_addresses: dict[str, int] = {}


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        PROCESSOR, FEATURES, opt=2, jit=True
    )


@cache
def _engine() -> Any:
    target = _target()
    llvm.check_jit_execution()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def _object_code(source: ir.Module) -> bytes:
    """Compile LLVM IR to object code.

    The IR is already vectorised, so only a few of LLVM's passes make it faster.
    """
    target = _target()
    source.triple, source.data_layout = target.triple, str(target.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)


def load(label: str, identity: object, generate: Callable[[str], ir.Module]) -> int:
    """Return the address of a function, which is compiled only if it is not in the disk cache.

    Args:
        label: The start of the function's name, for profilers and for the cache file.
        identity: Everything that the generated code depends on. Its repr must be the same in every process.
        generate: A function that takes a name, and returns a module that defines a function of that name.
    """
    platform = (llvmlite.__version__, llvm.get_process_triple(), PROCESSOR, FEATURES, LANES)
    name = f"{label}_{digest((identity, platform)):015x}"
    with compilation():
        if name not in _addresses:
            code = disk_cache.read(name)
            if code is None:
                code = _object_code(generate(name))
                disk_cache.write(name, code)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
        return _addresses[name]
