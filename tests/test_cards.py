"""Support rules and ranking see the real card. A stand-in for the driver describes each one."""

import ctypes
import types

import pytest
from support import forget_cards, own_factory

import ckreg
from ckreg.memory import _cards
from ckreg.problems import ContractionProblem, GroupedGemmProblem

# Compute capability, multiprocessors, and the shared memory that a block may ask for.
A100, RTX_3090, L4 = ((8, 0), 108, 166_912), ((8, 6), 82, 101_376), ((8, 9), 58, 101_376)
H100, H100_SLICE, RTX_5090 = ((9, 0), 132, 232_448), ((9, 0), 16, 232_448), ((12, 0), 170, 101_376)
GROUPS = GroupedGemmProblem(dtype="float16", m=[256] * 8, n=1024, k=512)
LARGE = "xdl_grouped/sm_80/gather-128x128"


@pytest.fixture
def host(monkeypatch):
    """Gives this host a card and a driver, and the plugins a build of their CUDA instances."""

    def describe(card, driver=13_000, toolkit="13.0.88", name="NVIDIA"):
        (major, minor), multiprocessors, shared = card

        def answer(pointer, value):
            ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = value
            return 0

        attributes = {16: multiprocessors, 75: major, 76: minor, 97: shared}
        library = types.SimpleNamespace(
            cuDeviceGetAttribute=lambda to, attribute, index: answer(to, attributes[attribute]),
            cuDriverGetVersion=lambda to: answer(to, driver),
            cuDeviceGetName=lambda to, size, index: setattr(to, "value", name.encode()),
        )
        monkeypatch.setattr(_cards, "cuda_driver", lambda: library)
        for instance in own_factory().instances():
            if instance.target.name.startswith("sm_"):
                family = instance.implementation
                monkeypatch.setattr(family, "_left_out", None)
                monkeypatch.setattr(family.kernels, "CUDA_VERSION", toolkit, raising=False)
        forget_cards()

    yield describe
    forget_cards()


def on_the_card(problem):
    return [each.id for each in own_factory().resolve(problem.describe("cuda"))]


@pytest.mark.parametrize("card", [RTX_3090, L4, RTX_5090])
def test_an_instance_refuses_a_card_with_too_little_shared_memory(host, card):
    host(card)
    reason = own_factory().instance(LARGE).is_supported_argument(GROUPS).reason
    assert "bytes of shared memory, and a block gets 101,376" in reason
    assert on_the_card(GROUPS) == ["xdl_grouped/sm_80/gather-64x64"]


def test_and_takes_one_with_enough(host):
    host(A100)
    assert on_the_card(GROUPS)[0] == LARGE


def test_stores_that_share_every_sector_with_other_tiles_are_avoided(host):
    """On an H100 the gather core takes 19 times as long as torch over this."""
    host(H100)
    sizes = {"a": 144, "b": 236, "c": 3140, "d": 256}
    ranked = on_the_card(ContractionProblem(dtype="bfloat16", spec="bad,acd->cba", sizes=sizes))
    staged, gather = (f"wmma_contraction/sm_90a/{name}" for name in ("staged", "v3-gather-128x128"))
    assert ranked.index(staged) < ranked.index(gather)


def test_an_absent_card_is_the_least_of_its_target(host):
    host(((7, 5), 40, 65_536))
    assert [each.id for each in own_factory().resolve(GROUPS, "sm_80")] == [
        "xdl_grouped/sm_80/gather-64x64"
    ]


def test_a_build_is_absent_on_a_driver_of_an_earlier_major_version(host):
    host(H100, driver=12_080)
    reason = own_factory().instance(LARGE).runs_here().reason
    assert "built with CUDA 13.0, and the driver is for CUDA 12.8" in reason
    assert not on_the_card(GROUPS)


@pytest.mark.parametrize(("card", "runs"), [(H100, True), (L4, True), (RTX_5090, False)])
def test_an_earlier_minor_version_runs_machine_code_but_not_ptx(host, card, runs):
    host(card, driver=12_080, toolkit="12.9.41")
    assert bool(on_the_card(GROUPS)) == runs


@pytest.mark.parametrize(("card", "splits"), [(H100, 16), (H100_SLICE, 2), (A100, 13), (L4, 2)])
def test_k_is_split_for_the_cards_own_multiprocessors(host, monkeypatch, card, splits):
    host(card)
    sizes = {"m": 192, "n": 512, "k": 2**16}  # 24 tiles, of which a multiprocessor may hold three
    argument = ContractionProblem(dtype="float32", spec="mk,kn", sizes=sizes).describe("cuda")
    family = own_factory().instance("wmma_contraction/sm_80/v3-gather-64x64").implementation
    asked = []

    def kernel(index, encoded, addresses):
        asked.append(memoryview(encoded).cast("q")[2])
        return types.SimpleNamespace(workspace_bytes=0)

    monkeypatch.setattr(family.kernels, "Kernel", kernel)
    family.kernel(argument)
    assert asked == [splits]


def test_fewer_multiprocessors_take_longer(host):
    problem = GroupedGemmProblem(dtype="float16", m=[2048] * 8, n=4096, k=4096)
    argument, times = problem.describe("cuda"), []
    for card in H100, H100_SLICE:
        host(card)
        verdicts = own_factory().explain(argument)
        times.append({each.id: choice.seconds for each, choice in verdicts if choice})
    assert times[0].keys() == times[1].keys() != set()
    assert all(times[1][id] > 2 * seconds for id, seconds in times[0].items())


@pytest.mark.gpu
def test_the_real_card_is_as_torch_describes_it(torch):
    card, known = _cards.installed_card("cuda:0"), torch.cuda.get_device_properties(0)
    assert card.multiprocessors == known.multi_processor_count
    assert card.shared_bytes == known.shared_memory_per_block_optin
    assert card.capability == (known.major, known.minor)
    family = ckreg.default_factory().instance(LARGE).implementation
    assert int(family.kernels.CUDA_VERSION.partition(".")[0]) <= _cards.driver_version()[0]


@pytest.mark.parametrize(
    ("name", "slow"),
    [("H20", True), ("H20-3e", True), ("H800 PCIe", True), ("H200", False), ("GH200", False)],
)
def test_float32_keeps_off_float64_tensor_cores_that_are_mostly_disabled(host, name, slow):
    host(H100, name=f"NVIDIA {name}")
    ranked = on_the_card(GroupedGemmProblem(dtype="float32", m=[2048] * 4, n=2048, k=2048))
    first = next(id for id in ranked if not id.startswith("vendor/"))
    assert ("dmma" not in first) == slow
