"""A pytest plugin that runs other tests on the AMD instances, without an AMD card.

    PYTHONPATH=tests pytest -p stand_ins --amd-on=cuda -m gpu tests/test_grouped.py

Each tile configuration becomes one instance that runs on an NVIDIA card (`cuda`) or in Triton's
interpreter (`cpu`), and all other instances are left out.
"""

import dataclasses
import os


def pytest_addoption(parser):
    parser.addoption("--amd-on", choices=["cpu", "cuda"], required=True)


def pytest_sessionstart(session):
    from ckreg.registry import _loading

    device = session.config.getoption("amd_on")
    if device == "cpu":
        interpret()
    listed = _loading.make_instances
    _loading.make_instances = lambda *arguments: stand_ins(listed(*arguments), device)


def pytest_collection_modifyitems(items):
    """A property test compiles dozens of kernels, one after another, so it starts first."""
    items.sort(key=lambda item: not getattr(item.obj, "is_hypothesis_test", False))


def stand_ins(instances, device):
    import ckreg

    class Anywhere(ckreg.Target):
        def runs_on(self, device):
            return True

    configurations = {}
    for instance in instances:
        if instance.target.name.startswith("gfx") and instance.family != "vendor":
            target = Anywhere(instance.target.name, device)
            family = type(instance.implementation)(target, instance.params)
            # Or every worker would begin with the check before each first launch.
            changed = {"implementation": family, "run_on_hardware": True}
            key = instance.family, instance.params
            # gfx90a multiplies 16-bit operands in its own way, which its catch-alls stand for.
            if target.name == "gfx90a":
                if instance.params.takes != "all":
                    continue
                key += ("flushes",)
            configurations.setdefault(key, dataclasses.replace(instance, **changed))
    return list(configurations.values())


def interpret():
    """Everything is ckreg's own but the last step, which hands a kernel to the card. Kernels
    defined after this cannot be compiled, so it needs a process of its own."""
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    from ckreg.cores.triton import _launch

    def word(value):
        if isinstance(value, tuple):
            return tuple(map(word, value))
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

    def launch(program, like, grid, *words):
        with np.errstate(all="ignore"):
            program.kernel()[grid](*word(words), *program.constants)

    _launch.Program.launch = launch
    _mend(interpreter, np, tl)

    # It patches the language again at every call of a function, which takes most of its time.
    patch, patched = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _mend(interpreter, np, tl):
    """The interpreter takes bfloat16 for uint16 and gives a comparison the type of its operands,
    and NumPy 2.4 breaks its loops."""
    from ml_dtypes import bfloat16

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, patch = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle(x.data.view(bfloat16).astype(np.float32), tl.float32)

    def cast_rightly(self, x, to):
        if to.scalar == tl.bfloat16:
            return handle(widened(x).data.astype(bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, widened(x), to)

    def patch_loops(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def splat_rightly(self, kind, x):
        return splat(self, kind, handle(x.data, tl.int1) if x.data.dtype == bool else x)

    splat, builder.create_splat = builder.create_splat, splat_rightly
    builder.cast_impl = cast_rightly
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    interpreter._patch_lang_tensor = patch_loops
