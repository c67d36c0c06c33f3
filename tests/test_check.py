"""`check` catches kernels that break the promise, and says how to repeat the failure."""

import numpy as np
import pytest
from sample_plugins import Matmul, factory_of, plugin_of, source_of

import ckreg


def beyond(array):
    """The element after the last in memory."""
    last = array[tuple(np.s_[:1] if stride < 0 else np.s_[-1:] for stride in array.strides)]
    return np.lib.stride_tricks.as_strided(last, (2,), (array.itemsize,))[1:]


class DropsTheTail(Matmul):
    def multiply(self, a, b, e, k_batch):
        whole_tiles = len(b) // 8 * 8
        super().multiply(a[:, :whole_tiles], b[:whole_tiles], e, k_batch)


class WritesPastItsOutput(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a, b, e, k_batch)
        if e.size:
            beyond(e)[...] = 0


class WritesIntoAnInput(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a, b, e, k_batch)
        b[-1:, -1:] = 0


class IgnoresKBatch(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a, b, e, 1)


class SkipsEmptySums(Matmul):
    def multiply(self, a, b, e, k_batch):
        if len(b):
            super().multiply(a, b, e, k_batch)


class AssumesAlignment(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a * (a.ctypes.data % 16 == 0), b, e, k_batch)


class AssumesPositiveStrides(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a, b, e[tuple(np.s_[:: -1 if s < 0 else 1] for s in e.strides)], k_batch)


class SumsInAnyOrder(Matmul):
    random = np.random.default_rng(0)

    def multiply(self, a, b, e, k_batch):
        order = self.random.permutation(len(b))
        super().multiply(a[:, order], b[order], e, k_batch)


class RoundsItsInputs(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a.astype(np.float16).astype(np.float32), b, e, k_batch)


class Raises(Matmul):
    def multiply(self, a, b, e, k_batch):
        super().multiply(a, b, e, k_batch // bool(len(a)))


FAULTS = {
    DropsTheTail: "elements are wrong",
    WritesPastItsOutput: "bytes outside the elements of e",
    WritesIntoAnInput: "wrote into the input b",
    IgnoresKBatch: "ignores k_batch",
    SkipsEmptySums: "is nan, not 0",
    AssumesAlignment: "elements are wrong",
    AssumesPositiveStrides: "elements are wrong",
    SumsInAnyOrder: "gave other bits",
    RoundsItsInputs: "elements are wrong",
    Raises: "raised ZeroDivisionError",
}


def test_a_right_kernel_passes():
    report = ckreg.check("matmul", factory=factory_of(Matmul))
    assert report, str(report)
    assert report.outcomes[0].problems == 64


@pytest.mark.parametrize("family", FAULTS, ids=lambda family: family.__name__)
def test_a_faulty_kernel_fails_with_a_description_that_repeats_it(write, family):
    faulty = factory_of(family)
    report = ckreg.check(factory=faulty)
    (outcome,) = report.outcomes
    assert not report
    assert outcome.status == "failed"
    assert FAULTS[family] in outcome.reason

    printed = "\n".join(str(outcome).splitlines()[1:])
    assert len(printed) < 300
    problems = [faulty.read(write(printed))]
    assert FAULTS[family] in ckreg.check(factory=faulty, problems=problems).outcomes[0].reason
    assert ckreg.check(factory=factory_of(Matmul), problems=problems)


def test_a_failure_is_shrunk_to_what_causes_it():
    (outcome,) = ckreg.check(factory=factory_of(AssumesPositiveStrides)).outcomes
    assert outcome.reproducer.storage == {"e": ckreg.Storage(flip=(0,))}
    assert outcome.reproducer.describe().flops < 20
    assert "layout" not in outcome.reproducer.to_yaml()


@pytest.mark.parametrize("rule", ["False", "not argument.flops"], ids=["nothing", "only_empty"])
def test_an_instance_that_computed_nothing_is_untested(install, cli, rule):
    body = f"""def is_supported_argument(self, argument):
        return ({rule}) and super().is_supported_argument(argument)"""
    install("shy", source_of("shy", body))
    status, out, _ = cli("check", "--plugin", "shy", "--count", 4)
    assert status == 1
    assert out.startswith("untested  shy/cpu-generic/only: accepted no problem")


def test_an_instance_for_an_absent_target_has_not_passed(install, cli):
    install("far", source_of("far", "def why_absent(self): return 'needs a compiler'"))
    status, out, _ = cli("check", "--plugin", "far")
    assert status == 1
    assert "skipped   1 for cpu-generic: needs a compiler" in out


def test_a_plugin_that_is_absent_or_broken_is_an_error(install):
    install("bad", "raise RuntimeError('no licence')")
    with pytest.raises(ckreg.PluginError, match="no licence"):
        ckreg.check("bad")
    with pytest.raises(ckreg.ArgumentError, match="unknown plugin 'absent'"):
        ckreg.check("absent")


@pytest.mark.parametrize("error", [0, 1])
def test_a_plugin_registered_in_this_process_for_one_spec(error):
    class Outer(ckreg.Family):
        name, operation = "outer", ckreg.Contraction

        def is_supported_argument(self, argument):
            facts = argument.spec, argument.a.dtype, argument.e.dtype, argument.epilogue
            return ckreg.Support(facts == ("i,j->ij", "float64", "float64", ()), "not its problem")

        def launch(self, argument):
            argument.e.numpy()[...] = np.outer(argument.a.numpy(), argument.b.numpy()) + error

    registry = ckreg.default_factory().registry
    registry.register(plugin_of(Outer), "outer")
    try:
        (outcome,) = ckreg.check("outer", count=8).outcomes
        with pytest.raises(ckreg.ArgumentError, match="did you mean 'outer'"):
            ckreg.check("outre")
    finally:
        registry.unregister("outer")
    assert outcome.status == ("failed" if error else "passed")


def test_a_plugin_installed_after_the_first_call(install):
    ckreg.default_factory()
    install("late", source_of("late"))
    assert ckreg.check("late", count=4)
