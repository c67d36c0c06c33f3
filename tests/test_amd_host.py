"""The host's side of the AMD instances: targets, support rules and the first launch."""

import ctypes
import subprocess
import sys
import types

import numpy as np
import pytest
from support import ROOT, altered, assert_equal, forget_cards, own_factory, whole, wide

import ckreg
from ckreg import Storage
from ckreg.checking import _first_launch
from ckreg.contracts import _targets
from ckreg.memory import _cards, _dlpack, _driver, _streams
from ckreg.problems import ContractionProblem, Dtypes, GroupedGemmFixedNKProblem, GroupedGemmProblem

CDNA, RDNA = ["gfx90a", "gfx942", "gfx950"], ["gfx1100", "gfx1201"]


@pytest.fixture
def rocm(monkeypatch):
    """Stands for a ROCm build of torch that sees cards of the given architectures."""

    def install(*names):
        cuda = types.SimpleNamespace(
            is_available=lambda: bool(names),
            device_count=lambda: len(names),
            get_device_properties=lambda index: types.SimpleNamespace(
                gcnArchName=names[index], multi_processor_count=60, shared_memory_per_block=65_536
            ),
        )
        monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda, Tensor=()))
        for module in _cards, _dlpack, _driver:
            monkeypatch.setattr(module, "rocm_library", lambda: "libtorch_hip.so")
        forget_cards()

    yield install
    forget_cards()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx950", "gfx950"),
        ("gfx1101", "gfx1100"),
        ("gfx1151", "gfx1100"),
        ("gfx1200", "gfx1201"),
    ],
)
def test_a_card_selects_the_target_of_its_generation(rocm, name, target):
    rocm("gfx1030", name)
    assert _targets.host_targets("cuda:1") == (target,)
    assert _targets.host_targets("cuda:0") == _targets.host_targets("cuda:2") == ()
    assert ckreg.Target.named(f" {name.upper()}").name == target


def test_a_rocm_build_is_known_without_importing_it(write):
    write("raise SystemExit('imported')", "torch/__init__.py")
    site = write("", "torch/lib/libtorch_hip.so").parents[2]
    code = f"import sys; sys.path.insert(0, {str(site)!r}); from ckreg.memory import _dlpack as d; "
    subprocess.run([sys.executable, "-c", code + "assert d.rocm_library()"], check=True, cwd=ROOT)


def test_the_ranking_sees_the_compute_units_of_the_card(rocm):
    argument = GroupedGemmProblem(dtype="float16", m=128, n=128 * 80, k=4096).describe("cuda")
    target, tile = ckreg.Target.named("gfx942"), (128, 128, 64)
    one_wave = ckreg.estimate_seconds(argument, target, tile)  # on the least card, which has 80
    rocm("gfx942")
    assert ckreg.estimate_seconds(argument, target, tile) > 1.5 * one_wave


class OnCard:
    """A host array that says it is on a device, and notes the stream that it is asked for."""

    def __init__(self, kind):
        self.kind = kind

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, max_version, stream):
        self.stream = stream
        return altered(np.ones(3), device_type=self.kind)


def test_dlpack_arrays_must_be_for_the_build_of_torch(rocm, monkeypatch):
    monkeypatch.setattr(_dlpack, "rocm_library", lambda: None)
    with pytest.raises(ckreg.ArgumentError, match="a is on an AMD card, which needs a ROCm build"):
        ckreg.view("a", OnCard(10))
    rocm("gfx942")
    array = OnCard(10)
    assert (ckreg.view("a", array).device, array.stream) == ("cuda:0", 0)
    with pytest.raises(ckreg.ArgumentError, match="a is on an NVIDIA card"):
        ckreg.view("a", OnCard(2))


def test_hip_is_asked_about_capture(rocm, monkeypatch):
    def capturing(stream, status):
        ctypes.cast(status, ctypes.POINTER(ctypes.c_int))[0] = stream.value == 7
        return 0

    rocm("gfx942")
    hip = types.SimpleNamespace(hipStreamIsCapturing=capturing)
    monkeypatch.setattr(_driver, "_hip_runtime", lambda: hip)
    monkeypatch.setattr(_driver, "cuda_driver", lambda: None)
    monkeypatch.setattr(_streams, "current_stream", lambda stream: stream)
    assert [_streams.is_capturing(stream) for stream in (7, 8)] == [True, False]


def test_resolving_needs_neither_triton_nor_torch():
    code = "import sys; sys.modules.update(triton=None, torch=None); import ckreg.__main__"
    file = "examples/experts_int8_bias_gelu.yaml"
    command = [sys.executable, "-c", code, "resolve", file, "--target", "gfx1201", "--explain"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "wmma_fixed_nk/gfx1201/decode-16x128x64" in result.stdout


def test_compile_names_the_targets_that_it_takes(cli):
    status, _, err = cli("compile", ROOT / "examples/grouped_gemm.yaml", "--target", "sm_80")
    assert status == 1
    assert "allowed here: gfx90a, gfx942" in err


@pytest.mark.parametrize("target", CDNA + RDNA)
def test_each_family_has_several_instances_and_a_catch_all(target):
    problems = [
        GroupedGemmProblem(dtype="float16", m=64, n=64, k=64),
        GroupedGemmFixedNKProblem(dtype="float16", m=[5, 7], n=64, k=64),
        ContractionProblem(dtype="float16", spec="mk,kn", sizes=dict.fromkeys("mnk", 64)),
    ]
    for problem in problems:
        instances = own_factory().resolve(problem, target)
        assert len(instances) >= (2 if target in RDNA and problem is problems[0] else 3)
        assert not any(instance.run_on_hardware for instance in instances)
        problem.dtype, problem.storage = "float64", {"a": Storage(flip=(0,), step=3)}
        assert own_factory().resolve(problem, target)
    assert {instance.params.pipeline for instance in instances} == {"v1", "v3"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "a must be float16 or bfloat16, and it is float32"),
        ({"k": 60}, "its shape is [16, 60] and its strides are [60, 1]"),
        ({"layout": "CRR"}, "a must be made of aligned 16-byte vectors that do not cross"),
        ({"storage": {"e": Storage(offset=1)}}, "it starts 2 bytes past a boundary"),
        ({"dtype": Dtypes("float16", "int8"), "n": 72}, "b must be made of aligned 16-byte"),
        ({"a_extra": ["m"], "a_op": "add"}, "a must be one tensor, and it is 2"),
        ({"b_extra": ["gk"], "b_op": "multiply"}, "scales that are constant along K"),
    ],
)
def test_refusals_name_the_rule(change, reason):
    fields = {"dtype": "float16", "m": [9, 7], "n": 64, "k": 64} | change
    instance = own_factory().instance("wmma_fixed_nk/gfx1201/prefill-128x128x32")
    assert reason in instance.is_supported_argument(GroupedGemmFixedNKProblem(**fields)).reason


@pytest.mark.parametrize(("rows", "name"), [(2, "decode"), (1024, "prefill")])
@pytest.mark.parametrize("target", CDNA + RDNA)
def test_the_rows_of_an_expert_choose_the_tile(target, rows, name):
    problem = GroupedGemmFixedNKProblem(dtype="bfloat16", m=rows, groups=32, n=4096, k=4096)
    assert f"/{name}-" in own_factory().resolve(problem, target)[0].id


def test_a_triton_row_that_cannot_launch_is_an_error_at_load(monkeypatch):
    family = own_factory().instance("xdl_grouped/gfx942/128x128x64").implementation
    with pytest.raises(ckreg.PluginError, match="runs on a GPU, and the target is cpu-avx2"):
        type(family)(ckreg.Target.named("cpu-avx2"), family.params)
    monkeypatch.setattr(family.kernels, "__package__", "json")
    with pytest.raises(ckreg.PluginError, match=r"needs the module json\._triton"):
        type(family)(family.target, family.params)


class TestFirstLaunch:
    """NumPy kernels under an AMD target, on a host that is said to run it."""

    @pytest.fixture(autouse=True)
    def _card(self, monkeypatch, tmp_path):
        monkeypatch.setenv("CKREG_CACHE_DIR", str(tmp_path))
        monkeypatch.setitem(_targets.TARGETS, "gfx942", ckreg.Target("gfx942", "cpu"))
        monkeypatch.setattr(_targets, "host_targets", lambda device: ("gfx942",))
        self.launches = []
        self.a, self.b = whole((3, 4), np.float32), whole((4, 5), np.float32)
        self.argument = ckreg.GroupedGemm([self.a], [self.b])

    def process(self, *kinds, run_on_hardware=False):
        """A factory as a new process would make it. It prefers the first kind."""
        launches = self.launches

        class Plain(ckreg.Family):
            name, operation = "plain", ckreg.GroupedGemm

            class Params(ckreg.Params, frozen=True):
                kind: str

            def is_supported_argument(self, argument):
                return ckreg.Support(argument.k_batch == 1, "k_batch must be 1")

            def estimate(self, argument):
                return kinds.index(self.params.kind)

            def launch(self, argument):
                launches.append(self.params.kind)
                if self.params.kind == "raising":
                    raise OSError("no C compiler")
                for e, values in zip(argument.e, argument.reference(), strict=True):
                    e.numpy()[...] = values + (self.params.kind == "wrong")

        row = {"family": "plain", "target": "gfx942", "name": "{kind}"}
        row |= {"params": {"kind": list(kinds)}, "run_on_hardware": run_on_hardware}
        plugin = types.SimpleNamespace(
            CKREG_API_VERSION=1,
            ckreg_families=ckreg.hookimpl(lambda: [Plain]),
            ckreg_catalog=ckreg.hookimpl(lambda: [row]),
        )
        registry = ckreg.Registry(only=[])
        registry.register(plugin, "plain")
        return ckreg.Factory(registry)

    def assert_runs(self, factory):
        assert_equal(factory.plan(self.argument)()[0], wide(self.a) @ wide(self.b))

    def test_it_is_checked_once_for_an_installation(self):
        first = self.process("right")
        first.resolve(self.argument)
        assert not self.launches
        for each in first, first, self.process("right"):
            self.assert_runs(each)
        assert len(self.launches) == 1 + 3

    def test_an_instance_that_has_run_on_its_hardware_is_not_checked(self):
        self.assert_runs(self.process("right", run_on_hardware=True))
        assert len(self.launches) == 1

    def test_a_failure_disables_it_until_its_record_is_deleted(self, tmp_path, write):
        with pytest.warns(RuntimeWarning, match="(?s)plain/gfx942/wrong failed.*report") as caught:
            self.assert_runs(self.process("wrong", "right"))
        later = self.process("wrong", "right")
        self.assert_runs(later)
        assert self.launches.count("wrong") == 1
        wrong = later.instance("plain/gfx942/wrong")
        with pytest.raises(ckreg.UnsupportedError, match=r"it is disabled.*elements are wrong"):
            wrong.launch(self.argument)

        message = str(caught[0].message)
        problem = later.read(write(message[message.index("operation:") :]))
        (outcome,) = ckreg.check(factory=later, instances=[wrong], problems=[problem]).outcomes
        assert outcome.status == "failed"
        assert "elements are wrong" in outcome.reason

        (record,) = [path for path in tmp_path.glob("*/*") if f"until {path} is deleted" in message]
        record.unlink()
        assert self.process("wrong").resolve(self.argument)

    def test_a_pinned_instance_is_checked_too(self):
        (wrong,) = self.process("wrong").instances()
        with pytest.warns(RuntimeWarning), pytest.raises(ckreg.UnsupportedError, match="disabled"):
            wrong.launch(self.argument)

    def test_an_exception_disables_it_for_one_process(self):
        for _ in range(2):
            with pytest.warns(RuntimeWarning, match="in this process: .*no C compiler"):
                self.assert_runs(self.process("raising", "right"))

    def test_a_graph_captures_only_what_has_been_checked(self, monkeypatch):
        factory = self.process("right")
        monkeypatch.setattr(_first_launch, "is_capturing", lambda like: True)
        with pytest.raises(ckreg.ArgumentError, match="once before the capture"):
            self.assert_runs(factory)
        for capturing, launches in (False, 2), (True, 3):
            monkeypatch.setattr(_first_launch, "is_capturing", lambda like, now=capturing: now)
            self.assert_runs(factory)
            assert len(self.launches) == launches

    def test_a_cache_that_cannot_be_written_is_no_failure(self, monkeypatch, write):
        monkeypatch.setenv("CKREG_CACHE_DIR", str(write("", "a file")))
        (instance,) = self.process("right").instances()
        for _ in range(2):
            instance.launch(self.argument)
        assert len(self.launches) == 1 + 2
