"""Dtypes, targets and activations that plugins add."""

import gc
import importlib.util
import types

import ml_dtypes
import numpy as np
import pytest
from sample_plugins import Matmul, plugin_of
from support import ROOT

import ckreg

EXAMPLE = ROOT / "examples" / "ckreg-e5m2"
E5M2 = ml_dtypes.float8_e5m2


def example():
    spec = importlib.util.spec_from_file_location("e5m2", EXAMPLE / "src/ckreg_e5m2/__init__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def giving(items):
    return lambda: items


def naming(plugin=None, **lists):
    plugin = plugin or types.SimpleNamespace(CKREG_API_VERSION=1)
    for kind, items in lists.items():
        setattr(plugin, f"ckreg_{kind}", ckreg.hookimpl(giving(items)))
    return plugin


@pytest.fixture
def installed():
    registry = ckreg.default_factory().registry
    registry.register(example(), "e5m2")
    yield registry
    if "softsign" in registry.activations:
        registry.unregister("e5m2")


@pytest.fixture
def registry():
    registry = ckreg.Registry(only=[])
    yield registry
    for plugin in registry.plugins:
        registry.unregister(plugin.name)


def operands():
    return [np.full((3, 4), 0.5, E5M2)], [np.full((4, 2), 1.5, E5M2)]


def test_ours_arrive_through_the_hooks(registry):
    assert registry.dtypes["bfloat16"].bits == 16
    assert registry.targets["sm_90a"].device == "cuda"
    assert registry.activations["relu"].reference(np.array([-1.0, 2.0])).tolist() == [0, 2]


def test_names_work_in_calls_descriptions_and_check(installed):
    for _ in range(2):
        (e,) = ckreg.grouped_gemm(*operands(), epilogue=["softsign"])
        assert e.dtype == E5M2
        assert (e == 0.75).all()
    factory = ckreg.default_factory()
    problem = factory.read(EXAMPLE / "problem.yaml")
    assert problem.describe().features == {"float8_e5m2", "softsign"}
    assert [each.id for each in factory.resolve(problem, "CPU-LE")] == ["e5m2/cpu-le/numpy"]
    assert [each.family for each in factory.instances(dtype="float8_e5m2")] == ["e5m2"]
    assert factory.tune(problem.bind(), 0).family == "e5m2"
    report = ckreg.check("e5m2")
    assert report, str(report)


def test_an_added_dtype_in_torch(installed):
    torch = pytest.importorskip("torch")
    a, b = (torch.full(shape, 1.0).to(torch.float8_e5m2) for shape in ((3, 4), (4, 2)))
    for _ in range(2):
        (e,) = ckreg.grouped_gemm([a], [b])
        assert e.dtype == torch.float8_e5m2
        assert (e.float() == 4).all()


def test_an_added_activation_has_no_derivative(registry):
    torch = pytest.importorskip("torch")
    from ckreg.torch._steps import epilogue_gradients

    registry.register(naming(activations=[ckreg.Activation("square", np.square)]), "square")
    with pytest.raises(ckreg.UnsupportedError, match=r"square .* no derivative"):
        epilogue_gradients("square", lambda dtype: torch.ones(1, 1), [], [], torch.ones(1, 1))


@pytest.mark.parametrize("epilogue", [[], ["softsign"]])
def test_only_a_family_that_lists_a_name_is_asked(installed, epilogue):
    a, b = operands() if not epilogue else ([np.ones((3, 4), "f4")], [np.ones((4, 2), "f4")])
    argument = ckreg.GroupedGemm(a, b, epilogue=epilogue)
    answers = [(i, s) for i, s in ckreg.default_factory().explain(argument) if i.runs_here()]
    ours = [s for i, s in answers if i.family == "xdl_grouped" and i.target.device == "cpu"]
    assert ours
    assert all(f"do not include {min(argument.features)}" in s.reason for s in ours)


def test_a_tile_core_refuses_a_name_that_its_family_lists(installed, monkeypatch):
    argument = ckreg.GroupedGemm(
        [np.ones((3, 4), "f4")], [np.ones((4, 2), "f4")], epilogue=["softsign"]
    )
    for instance in ckreg.default_factory().instances(target="cpu-generic", dtype="float32"):
        if instance.family == "xdl_grouped":
            monkeypatch.setattr(type(instance.implementation), "features", ("softsign",))
            assert "softsign" in instance.is_supported_argument(argument).reason


def test_names_leave_with_their_plugin(installed):
    ckreg.grouped_gemm(*operands())
    installed.unregister("e5m2")
    a = [np.ones((2, 2), "f4")]
    with pytest.raises(ckreg.ArgumentTypeError, match="float8_e5m2"):
        ckreg.grouped_gemm(*operands())
    with pytest.raises(ckreg.ArgumentError, match="softsign"):
        ckreg.grouped_gemm(a, a, epilogue=["softsign"])
    with pytest.raises(ckreg.ArgumentError, match="unknown target"):
        ckreg.Target.named("cpu-le")


def test_names_leave_with_their_registry():
    registry = ckreg.Registry(only=[])
    registry.register(naming(targets=[ckreg.Target("cpu-brief", "cpu")]), "brief")
    assert ckreg.Target.named("cpu-brief").runs_on("cpu")
    del registry
    gc.collect()
    with pytest.raises(ckreg.ArgumentError, match="unknown target"):
        ckreg.Target.named("cpu-brief")


@pytest.mark.parametrize("fault", ["activation", "dtype"])
def test_check_tries_the_added_names(registry, fault):
    plugin = example()
    if fault == "activation":
        naming(plugin, activations=[ckreg.Activation("softsign", np.tanh)])
    else:
        naming(plugin, dtypes=[ckreg.DType("float8_e5m2", 8, ml_dtypes.float8_e4m3fn)])
    registry.register(plugin, "e5m2")
    (outcome,) = ckreg.check("e5m2", factory=ckreg.Factory(registry)).outcomes
    assert outcome.status == "failed"


@pytest.mark.parametrize("numpy", [np.uint8, np.int16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_other_kinds_of_dtype_pass_check(registry, numpy):
    class Own(Matmul):
        features = ("own",)

        def is_supported_argument(self, argument):
            plain = not argument.epilogue and argument.k_batch == 1
            return plain and all(t.dtype == "own" for t in argument.inputs)

        def multiply(self, a, b, e, k_batch):
            with np.errstate(over="ignore"):
                e[...] = a.astype("f8") @ b.astype("f8")

    dtype = ckreg.DType("own", 8 * np.dtype(numpy).itemsize, numpy)
    registry.register(naming(plugin_of(Own), dtypes=[dtype]), "own")
    report = ckreg.check("own", factory=ckreg.Factory(registry), count=24)
    assert report, str(report)


def test_a_target_serves_other_plugins_while_it_stays(registry):
    here = [True]
    target = ckreg.Target("cpu-own", "cpu", present=lambda device: here[0])
    registry.register(naming(targets=[target]), "target")
    registry.register(plugin_of(Matmul, target="cpu-own"), "user")
    (instance,) = registry.instances
    assert instance.runs_here()
    here[0] = False
    assert "runs cpu-own" in instance.runs_here().reason
    here.clear()
    assert "raised IndexError" in instance.runs_here().reason
    registry.unregister("target")
    assert not registry.instances


@pytest.mark.parametrize(
    ("lists", "words"),
    [
        ({"dtypes": [ckreg.DType("float16", 16, np.float16)]}, "dtype float16 is built"),
        ({"dtypes": [ckreg.DType("bf16", 8, np.uint8)]}, "dtype bf16 is built"),
        ({"dtypes": [ckreg.DType("mine", 32, np.float32)]}, "float32 of the dtype mine is built"),
        ({"dtypes": [ckreg.DType("float8_e5m2", 8, E5M2)]}, "float8_e5m2 is already used"),
        ({"dtypes": [ckreg.DType("fp8", 8, E5M2)]}, "dtype fp8 is already used"),
        ({"dtypes": [ckreg.DType("softsign", 8, np.uint8)]}, "softsign is already used"),
        ({"dtypes": [ckreg.DType("byte", 16, np.uint8)]}, "byte has bits=16"),
        ({"dtypes": [ckreg.DType("pair", 64, np.complex64)]}, "pair has numpy"),
        ({"dtypes": ["uint8"]}, "not a ckreg.DType"),
        ({"targets": [ckreg.Target("sm_80", "cuda")]}, "target sm_80 is built"),
        ({"targets": [ckreg.Target("gfx1101", "cuda")]}, "target gfx1101 is built"),
        ({"targets": [ckreg.Target("cpu-le", "cpu")]}, "cpu-le is already used by the plugin e5m2"),
        ({"targets": [ckreg.Target("tpu-v5", "tpu")]}, "allowed: cpu, cuda"),
        ({"activations": [ckreg.Activation("relu", abs)]}, "activation relu is built"),
        ({"activations": [ckreg.Activation("add", abs)]}, "activation add is built"),
        ({"activations": [ckreg.Activation("gate", abs)]}, "activation gate is built"),
        ({"activations": [ckreg.Activation("softsign", abs)]}, "softsign is already used"),
        ({"activations": [ckreg.Activation("mish", abs)] * 2}, "mish is given twice"),
        ({"activations": [ckreg.Activation("Mish", abs)]}, "'Mish'; expected a word in lower"),
    ],
)
def test_a_clash_or_a_mistake_is_named(registry, lists, words):
    registry.register(example(), "e5m2")
    with pytest.raises(ckreg.PluginError, match=words):
        registry.register(naming(**lists), "second")
    assert [plugin.name for plugin in registry.plugins] == ["e5m2"]


def test_two_registries_cannot_disagree_on_a_dtype(registry):
    registry.register(example(), "e5m2")
    wider = naming(dtypes=[ckreg.DType("float8_e5m2", 16, np.uint16)])
    with pytest.raises(ckreg.PluginError, match="float8_e5m2 is another type"):
        ckreg.Registry(only=[]).register(wider, "wider")
