"""Write a CPU kernel in Python, on whole vector registers, and compile it in a moment.

A kernel runs once, on stand-ins that record LLVM's instructions. So `range` and `if` act while it
compiles, and `span` and `when` act in the machine code. Nothing checks an index. Numba cannot hold
sums in vector registers, and takes longer to start than a short job does to finish.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import binding, ir

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_TARGETS = {"AVX512": "x86-64-v4", "AVX2": "x86-64-v3"}
# Two registers of float32, and as many rows of them as leave registers for a product's operands.
LANES, ROWS = (32, 8) if _CAPABILITY == "AVX512" else (16, 6)
CACHE_LINE = 64

_INT16, _INT32, _INT64 = map(ir.IntType, (16, 32, 64))
_STORED = {torch.bfloat16: _INT16, torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_POINTER = ir.PointerType()
_builder = ContextVar[ir.IRBuilder]("builder")


def _emit(instruction: str, *arguments: Any, **options: Any) -> Any:
    """A Python float stands for lanes like those of the last `Lanes` among the arguments."""
    kinds = [argument.raw.type for argument in arguments if isinstance(argument, Lanes)]
    raw = (kinds[-1](value) if type(value) is float else _raw(value) for value in arguments)
    return getattr(_builder.get(), instruction)(*raw, **options)


def _raw(value: Any) -> Any:
    if isinstance(value, Int | Lanes):
        return value.raw
    return _INT64(value) if type(value) is int else value


def _call(intrinsic: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = _builder.get().module.declare_intrinsic(intrinsic, fnty=kind)
    return _emit("call", function, arguments, **options)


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
    """A vector of real numbers. `a > b` holds also where either is NaN."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _operator("fadd", flags=["contract"])
    __mul__ = __rmul__ = _operator("fmul", flags=["contract"])
    __sub__ = _operator("fsub", flags=["contract"])
    __gt__ = _operator("fcmp_unordered", ">")

    def double(self) -> "Lanes":
        return Lanes(_emit("fpext", self, ir.VectorType(ir.DoubleType(), self.raw.type.count)))

    def sum(self) -> "Lanes":
        """Of float64 lanes, as a single lane."""
        name, real = f"llvm.vector.reduce.fadd.v{self.raw.type.count}f64", ir.DoubleType()
        total = _call(name, real, real(-0.0), self.raw, fastmath=["reassoc"])
        return Lanes(_emit("bitcast", total, ir.VectorType(real, 1)))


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


@dataclass(frozen=True)
class Array:
    """Memory that holds `dtype`. `array[i]` is `count` values from i on, in at least float32."""

    address: Int
    dtype: torch.dtype = torch.float32
    count: int = LANES

    def __add__(self, offset: Any) -> "Array":
        return replace(self, address=self.address + offset * self.dtype.itemsize)

    def __getitem__(self, at: Any) -> Lanes:
        kind = ir.VectorType(_STORED[self.dtype], self.count)
        value = _emit("load", self._pointer(at), typ=kind, align=2)
        if self.dtype == torch.bfloat16:
            words, floats = (ir.VectorType(t, self.count) for t in (_INT32, ir.FloatType()))
            value = _emit("bitcast", _emit("shl", _emit("zext", value, words), words(16)), floats)
        return Lanes(value)

    def __setitem__(self, at: Any, value: Any) -> None:
        if self.dtype == torch.bfloat16:
            words, halves = (ir.VectorType(t, self.count) for t in (_INT32, _INT16))
            rounded = _emit("add", _emit("bitcast", value, words), words(0x8000))
            value = _emit("trunc", _emit("lshr", rounded, words(16)), halves)
        _emit("store", value, self._pointer(at), align=2)

    def get(self, at: Any, there: Any) -> Lanes:
        """As `self[at]` if it is there. If not, zeros, and that memory is not touched."""
        nothing = _emit("ptrtoint", _builder.get().module.get_global("zeros"), _INT64)
        return replace(self, address=where(there, (self + at).address, nothing))[0]

    def one(self, at: Any) -> Lanes:
        """A single value, in every lane."""
        value = replace(self, count=1)[at]
        return Lanes(_emit("shuffle_vector", value, value, ir.VectorType(_INT32, self.count)(None)))

    def prefetch(self, at: Any) -> None:
        _call("llvm.prefetch.p0", ir.VoidType(), self._pointer(at), *map(_INT32, (0, 3, 1)))

    def _pointer(self, at: Any) -> Any:
        first = _emit("inttoptr", self.address, _POINTER)
        return _emit("gep", first, [_raw(at)], source_etype=_STORED[self.dtype])


def zeros(dtype: torch.dtype = torch.float32, count: int = LANES) -> Lanes:
    return Lanes(ir.VectorType(_STORED[dtype], count)(None))


class Sum:
    """A running total of `Lanes` or of whole numbers, which stays in registers."""

    def __init__(self, start: Lanes | int) -> None:
        self.kind = Lanes if isinstance(start, Lanes) else Int
        with _builder.get().goto_entry_block():
            self.place = _emit("alloca", _raw(start).type)
        _emit("store", start, self.place)

    def add(self, term: Any) -> None:
        _emit("store", self.total + term, self.place)

    @property
    def total(self) -> Any:
        return self.kind(_emit("load", self.place))


def word(address: Int, at: Any) -> Int:
    """An entry of an int64 array."""
    return Int(_emit("load", _emit("inttoptr", address + 8 * at, _POINTER), typ=_INT64))


def take_number(counter: Int) -> Int:
    """Count up at an address, giving each thread that asks another number."""
    return Int(_emit("atomic_rmw", "add", _emit("inttoptr", counter, _POINTER), 1, "monotonic"))


class Kernel:
    """`body(begin, end, *job)`, compiled for `launch`. Each argument is an `Int`."""

    def __init__(self, body: Callable[..., None], words: int) -> None:
        module = ir.Module()
        nothing = zeros(torch.float64).raw
        ir.GlobalVariable(module, nothing.type, "zeros").initializer = nothing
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
        machine = target.create_target_machine(_TARGETS.get(_CAPABILITY, ""), jit=True)
        parsed = binding.parse_assembly(str(module))
        passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=1))
        passes.getModulePassManager().run(parsed, passes)
        self.engine = binding.create_mcjit_compiler(parsed, machine)
        self.address = self.engine.get_function_address("kernel")
