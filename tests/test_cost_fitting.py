"""The cost models' constants are data, which `python -m benchmarks measure` and `fit` renew."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import ROOT, own_factory

import ckreg
from ckreg.cores import _constants
from ckreg.cores.cpu import _cost as cpu_cost
from ckreg.cores.cuda import _cost as cuda_cost
from ckreg.memory._cards import Card

with mock.patch.dict(os.environ):  # the import clears variables that later tests inherit
    from benchmarks.costs import fit, models, problems, records

H100 = Card(132, 232_448, (9, 0))


def unmeasured(device, count, card=H100):
    """Each instance of one target takes a microsecond on each problem."""
    target = "cpu-avx2" if device == "cpu" else "sm_90a"
    ids = tuple(each.id for each in ckreg.Factory().instances(target=target))
    machine = records.Machine(device, "New", None if device == "cpu" else card, ids)
    times = dict.fromkeys(range(len(ids)), 1.0)
    return [(machine, records.Record(*problems.draw(device, 0, i), times)) for i in range(count)]


def estimates(measured):
    model = models.Models(models.rows_of(measured))
    return model.logs(np.zeros(len(model.keys)))


@pytest.mark.parametrize(
    ("device", "factors"),
    [
        ("cpu", {"pack_b": 2, "launch_seconds": 0.6}),
        ("cuda", {"gather_slow_line": 2, "start": 0.6}),
    ],
    ids=["cpu", "cuda"],
)
def test_a_fit_recovers_changed_constants(monkeypatch, device, factors):
    monkeypatch.setattr(fit, "_ROUNDS", 3)
    monkeypatch.setattr(fit, "_PRIOR", 0.02)
    rows = models.rows_of(unmeasured(device, 40))
    truth = models.Models(rows)
    own = str((cpu_cost if device == "cpu" else cuda_cost)._CONSTANTS.path)
    wanted = np.log([factors.get(name, 1) if path == own else 1 for path, name in truth.keys])
    before, times = truth.logs(0 * wanted), truth.logs(wanted)
    model = models.Models([r._replace(seconds=t) for r, t in zip(rows, np.exp(times), strict=True)])
    shift = fit.fitted(model)
    assert shift[wanted != 0] == pytest.approx(wanted[wanted != 0], abs=0.2)
    assert abs(model.logs(shift) - times).mean() < abs(before - times).mean() / 5


def test_a_last_resort_is_left_out_of_a_fit():
    ids = "vendor/sm_80/grouped_gemm_fixed_nk", "wmma_fixed_nk/sm_90a/gather-128x128"
    fields = {"operation": "grouped_gemm_fixed_nk", "dtype": "bf16", "m": [8, 8], "n": 64, "k": 64}
    record = records.Record("decode", fields, {0: 1.0, 1: 1.0})
    rows = models.rows_of([(records.Machine("cuda", "New", H100, ids), record)])
    assert [row.instance.id for row in rows] == [ids[1]]


def test_the_card_is_the_one_that_was_measured():
    few, many = (
        estimates(unmeasured("cuda", 8, H100._replace(multiprocessors=n))) for n in (9, 132)
    )
    assert np.median(few - many) > 1


@pytest.mark.parametrize("options", [[], ["--defaults"]], ids=["own", "defaults"])
def test_written_constants_reach_only_their_hardware(monkeypatch, tmp_path, options):
    path = Path(shutil.copy(cpu_cost._CONSTANTS.path, tmp_path))
    monkeypatch.setattr(cpu_cost, "_CONSTANTS", _constants.Constants(path))
    monkeypatch.setattr(fit, "_ROUNDS", 1)

    def store_in_the_copy(values, model):
        models.store({key: value for key, value in values.items() if key[0] == str(path)}, model)

    monkeypatch.setattr(fit, "store", store_in_the_copy)

    def values(model):
        monkeypatch.setattr(_constants, "device_model", lambda device: model)
        return _constants.Constants(path).on("cpu")

    measured, file = unmeasured("cpu", 32), tmp_path / "times.jsonl"
    for entry in measured[0][0], *(record for _, record in measured):
        records.append(file, entry)
    before = values("Other")
    fit.main([str(file), "--write", *options])
    assert values("New").cycles_per_second > before.cycles_per_second
    assert values("Other") == (values("New") if options else before)


def test_a_damaged_file_is_refused_at_its_line(tmp_path, capsys):
    records.append(file := tmp_path / "times.jsonl", unmeasured("cpu", 1)[0][0])
    file.write_bytes(file.read_bytes() + b'["dots",{')
    with pytest.raises(SystemExit):
        fit.main([str(file)])
    assert "times.jsonl:2: " in capsys.readouterr().err


def test_measuring_outlives_a_failing_instance(monkeypatch, capsys, device):
    pytest.importorskip("torch", reason="needs torch")
    from benchmarks.costs import stopwatch

    factory = own_factory()
    problem = factory.read(ROOT / "examples/experts_add_scale.yaml")
    broken, *others = factory.resolve(problem.bind(device))
    monkeypatch.setattr(broken.implementation, "prepare", mock.Mock(side_effect=OSError("no")))
    ids = [each.id for each in factory.instances()]
    monkeypatch.setattr(stopwatch.timing, "wait_until_idle", lambda: None)
    assert set(stopwatch.seconds(factory, problem, device, ids)) == {each.id for each in others}
    assert f"{broken.id} failed: no" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("ckreg/cores/**/*.json"), *ROOT.glob("plugins/*/src/*/*.json")]),
    ids=lambda path: "/".join(path.parts[-2:]),
)
def test_constants_are_positive_and_explained(path):
    stored = json.loads(path.read_bytes())
    assert all(value > 0 and meaning for value, meaning in stored["defaults"].values())
    for own in stored["fitted"].values():
        assert own.keys() <= stored["defaults"].keys() and min(own.values()) > 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/costs/data/*")), ids=lambda p: p.name)
def test_committed_times_are_of_todays_instances(path):
    some = records.read(path)[::20]
    assert len(models.rows_of(some)) > 0.8 * sum(len(record.microseconds) for _, record in some)
