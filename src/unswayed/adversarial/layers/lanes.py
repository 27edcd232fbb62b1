"""Write an x86 kernel in Python, on whole vector registers, and compile it in a tenth of a second.

A kernel runs once, on stand-ins that record LLVM's instructions. So `range` and `if` act while it
compiles, and `span` and `when` act in the machine code. Nothing checks an index. Numba cannot hold
sums in vector registers, and would take seconds to compile.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from llvmlite import binding, ir

_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Two registers, and as many rows of them as leave registers for a product's operands.
LANES, ROWS = (32, 8) if _WIDE else (16, 6)

_INT16, _INT32, _INT64 = map(ir.IntType, (16, 32, 64))
_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _INT32, _INT16))
_POINTER = ir.PointerType()
_builder = ContextVar[ir.IRBuilder]("builder")


def _emit(instruction: str, *arguments: Any, **options: Any) -> Any:
    return getattr(_builder.get(), instruction)(*map(_raw, arguments), **options)


def _raw(value: Any) -> Any:
    if isinstance(value, Int | Lanes):
        return value.raw
    return {int: _INT64, float: _FLOATS}.get(type(value), lambda same: same)(value)


def _operator(*instruction: str, swapped: bool = False, **options: Any) -> Any:
    def apply(self: Any, other: Any) -> Any:
        operands = (other, self) if swapped else (self, other)
        return type(self)(_emit(*instruction, *operands, **options))

    return apply


class Int:
    """A 64-bit integer, or a truth value. Only numbers of at least 0 may be divided."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")


class Lanes:
    """LANES float32 numbers. `a > b` holds also where either is NaN."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _operator("fadd", flags=["contract"])
    __mul__ = __rmul__ = _operator("fmul", flags=["contract"])
    __sub__ = _operator("fsub", flags=["contract"])
    __gt__ = _operator("fcmp_unordered", ">")


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    chosen = _emit("select", condition, then, otherwise)
    return Int(chosen) if chosen.type == _INT64 else Lanes(chosen)


def least(a: Any, b: Any) -> Int:
    return where(a < b, a, b)


def when(condition: Any) -> AbstractContextManager[Any]:
    return _emit("if_then", condition)


def span(start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
    builder = _builder.get()
    before, (test, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = Int(builder.phi(_INT64))
    index.raw.add_incoming(_raw(start), before)
    _emit("cbranch", index < stop, body, after)
    builder.position_at_end(body)
    yield index
    index.raw.add_incoming(_raw(index + step), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


class Array:
    """Memory that holds float32 or bfloat16. `array[i]` is the LANES values from i on."""

    def __init__(self, address: Int, dtype: torch.dtype = torch.float32) -> None:
        self.address, self.dtype, self.narrow = address, dtype, dtype == torch.bfloat16

    def __add__(self, offset: Any) -> "Array":
        return Array(self.address + offset * self.dtype.itemsize, self.dtype)

    def __getitem__(self, at: Any) -> Lanes:
        if not self.narrow:
            return Lanes(_emit("load", self._pointer(at), typ=_FLOATS, align=4))
        words = _emit("zext", _emit("load", self._pointer(at), typ=_HALVES, align=2), _WORDS)
        return Lanes(_emit("bitcast", _emit("shl", words, _WORDS(16)), _FLOATS))

    def __setitem__(self, at: Any, value: Any) -> None:
        if self.narrow:
            words = _emit("add", _emit("bitcast", value, _WORDS), _WORDS(0x8000))
            value = _emit("trunc", _emit("lshr", words, _WORDS(16)), _HALVES)
        _emit("store", value, self._pointer(at), align=2)

    def get(self, at: Any, there: Any) -> Lanes:
        """As `self[at]` if it is there. If not, zeros, and that memory is not touched."""
        zeros = _emit("ptrtoint", _builder.get().module.get_global("zeros"), _INT64)
        return Array(where(there, (self + at).address, zeros), self.dtype)[0]

    def one(self, at: Any) -> Lanes:
        """A single float32 value, in every lane."""
        value = _emit("load", self._pointer(at), typ=ir.FloatType())
        first = _emit("insert_element", _FLOATS(None), value, _INT32(0))
        return Lanes(_emit("shuffle_vector", first, first, _WORDS(None)))

    def prefetch(self, at: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, _INT32, _INT32, _INT32])
        function = _builder.get().module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        _emit("call", function, [self._pointer(at), *map(_INT32, (0, 3, 1))])

    def _pointer(self, at: Any) -> Any:
        first = _emit("inttoptr", self.address, _POINTER)
        return _emit("gep", first, [_raw(at)], source_etype=_INT16 if self.narrow else _INT32)


class Sum:
    """A running total, which stays in registers."""

    def __init__(self) -> None:
        with _builder.get().goto_entry_block():
            self.place = _emit("alloca", _FLOATS)
        _emit("store", 0.0, self.place)

    def add(self, term: Lanes) -> None:
        _emit("store", self.total + term, self.place)

    @property
    def total(self) -> Lanes:
        return Lanes(_emit("load", self.place))


def take_number(counter: Int) -> Int:
    """Count up at an address, giving each thread that asks another number."""
    return Int(_emit("atomic_rmw", "add", _emit("inttoptr", counter, _POINTER), 1, "monotonic"))


class Kernel:
    """`body(begin, end, *job)`, compiled for `launch`. Each argument is an `Int`."""

    def __init__(self, body: Callable[..., None], words: int) -> None:
        module = ir.Module()
        ir.GlobalVariable(module, _FLOATS, "zeros").initializer = _FLOATS(None)
        kind = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _INT64.as_pointer()])
        function = ir.Function(module, kind, "kernel")
        builder = ir.IRBuilder(function.append_basic_block())
        _builder.set(builder)
        *ends, job = function.args
        given = (builder.load(builder.gep(job, [_INT64(i)])) for i in range(words))
        body(*map(Int, [*ends, *given]))
        builder.ret_void()

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_default_triple()
        machine = target.create_target_machine("x86-64-v4" if _WIDE else "x86-64-v3", jit=True)
        parsed = binding.parse_assembly(str(module))
        passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=1))
        passes.getModulePassManager().run(parsed, passes)
        self.engine = binding.create_mcjit_compiler(parsed, machine)
        self.address = self.engine.get_function_address("kernel")
