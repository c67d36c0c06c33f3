"""Supported means correct, on seeded random problems of every built-in kind."""

import collections
import itertools

import pytest
from support import ROOT, assert_right, factory

import ckreg
from ckreg.checking._samples import samples
from ckreg.contracts import _targets
from ckreg.cores import FORMAT_FEATURES
from ckreg.memory._cards import Card
from ckreg.memory._dtypes import COMPLEX
from ckreg.problems import BUILT_IN

each_kind = pytest.mark.parametrize("schema", BUILT_IN, ids=lambda schema: schema.operation.kind)
EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*.*"))
    if path.stem not in ("catalog", "sizes")
]


def instances_of(schema, device):
    return [
        instance
        for instance in factory().instances()
        if instance.implementation.operation is schema.operation
        and instance.target.device == device
    ]


def reaching(instances, schema, device):
    """Samples that are not empty, of which each instance accepts at least two."""
    waiting, problems = collections.Counter(instances * 2), []
    for problem in itertools.islice(samples(schema, 0, COMPLEX + FORMAT_FEATURES), 2000):
        described = problem.describe(device)
        if described.flops and (
            takers := [i for i in waiting if i.is_supported_argument(described)]
        ):
            waiting -= collections.Counter(takers)
            problems.append(problem)
        if not waiting:
            break
    assert not waiting
    return problems


@each_kind
@pytest.mark.parametrize("seed", range(1, 5))
def test_each_instance_refuses_or_is_right_and_one_accepts(device, schema, seed):
    for problem in itertools.islice(samples(schema, seed), 20):
        assert_right(problem, device)


@each_kind
@pytest.mark.small
def test_allocations_of_the_exact_size(device, schema):
    """Without guard bands, a sanitizer sees a read past the end as well as a write."""
    runnable = [each for each in instances_of(schema, device) if each.runs_here()]
    for problem in [*itertools.islice(samples(schema, 5), 12), *reaching(runnable, schema, device)]:
        assert_right(problem, device, guard=0, repeat=False)


@each_kind
def test_check_passes_every_instance(device, schema):
    report = ckreg.check(factory=factory(), instances=instances_of(schema, device), count=20)
    assert report, str(report)


@each_kind
def test_the_samples_reach_the_instances_of_absent_targets_too(monkeypatch, schema):
    monkeypatch.setitem(_targets._LEAST_CARDS, "sm_80", Card(108, 166_912))  # an A100 takes all
    for device in "cpu", "cuda":
        assert reaching(instances_of(schema, device), schema, device)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples(device, path):
    assert_right(factory().read(path), device, repeat=False)
