"""A plugin's catalog makes instances, and a user's selects, orders or disables them."""

import pytest
import yaml
from sample_plugins import Matmul, plugin_of
from support import ROOT, factory, own_factory

import ckreg
from ckreg.problems import GroupedGemmProblem


class Tiled(Matmul):
    name = "tiled"

    class Params(ckreg.Params, frozen=True):
        tile: int
        unroll: bool = False

    def estimate(self, argument):
        return 1 / self.params.tile


ROWS = """\
version: 1
instances:
  - family: tiled
    target: cpu-generic
    name: "t{tile}"
    params: {tile: [8, 16, 32]}
"""


def registry_of(path):
    plugin = plugin_of(Tiled)
    plugin.ckreg_catalog = ckreg.hookimpl(lambda: path)
    registry = ckreg.Registry(only=[])
    registry.register(plugin, "tiled")
    return registry


def test_lists_expand_to_their_product(write):
    text = ROWS.replace("cpu-generic", "[cpu-generic, SM_80]").replace("{tile}", "{tile}-{unroll}")
    instances = registry_of(write(text.replace("16, 32]", "16], unroll: [no, yes]"))).instances
    assert [instance.id for instance in instances] == [
        f"tiled/{target}/t{tile}-{unroll}"
        for target in ("cpu-generic", "sm_80")
        for tile in (8, 16)
        for unroll in ("false", "true")
    ]
    assert instances[1].params == Tiled.Params(8, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "line 1: version: unknown value '2'"),
        ("family: tiled", "family: tilde", "line 3: instances[0].family: unknown family 'tilde'"),
        ("cpu-generic", "cpu", "line 4: instances[0].target: unknown target 'cpu'"),
        ("t{tile}", "t", "line 5: instances[0].name: the id tiled/cpu-generic/t is used twice"),
        ("t{tile}", "t{tlie}", "unknown parameter 'tlie'"),
        ("t{tile}", "a/{tile}", "may hold only letters"),
        ('"t{tile}"', "{tile}", "line 5: instances[0].name: expected text"),
        ("16, 32", "big", "line 6: instances[0].params.tile: expected a whole number"),
        ("32]", "32], unrol: true", "unknown field 'unrol' (did you mean 'unroll'?)"),
        ("[8, 16, 32]", "[]", "an empty list leaves no instance"),
        ("32]", "32]" + "".join(f", p{i}: [0, 1]" for i in range(20)), "limit of 1,000,000"),
        ("16, 32", "010", "line 6: 010 is ambiguous"),
        ("t{tile}", "{tile}" * 100_000, "longer than the limit of 256 characters"),
        ("16, 32", "x" * 2**20, "longer than the limit of 256 characters"),
        ("32]", f"32], a: {[0] * 1000}, b: [{[0] * 1000}]", "limit of 1,000,000"),
    ],
    ids=range(15),
)
def test_a_bad_row_is_named(write, old, new, message):
    with pytest.raises(ckreg.PluginError) as caught:
        registry_of(write(ROWS.replace(old, new)))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "tiles"),
    [
        ("version: 1", [32, 16, 8]),
        ("instances: [tiled]", [32, 16, 8]),
        ("instances: [tiled/cpu-generic/t8, '*']", [8, 32, 16]),
        ("instances: ['*/T8', '*/t16']", [8, 16]),
        ("instances: ['*/t8', '*/t16']\norder: fastest", [16, 8]),
        ("Version: 1.0\nInstances: ['*/t8', '*/t16']\nOrder: ' FASTEST '", [16, 8]),
        (f"instances: ['{'*' * 253}/t8']", [8]),
        ("disable: ['*/t32']", [16, 8]),
        ("disable: [tiled/cpu-generic]", []),
        (ROWS.replace("16, 32", "16"), [16, 8]),
    ],
)
def test_a_users_catalog(write, text, tiles):
    chosen = ckreg.Factory(registry_of(write(ROWS, "rows.yaml")), catalog=write(text))
    problem = GroupedGemmProblem(dtype="float32", m=1, n=1, k=1)
    assert [instance.params.tile for instance in chosen.resolve(problem)] == tiles
    assert len(chosen.instances()) == len(tiles)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("disable:\n- tiled\n- tilde", "line 3: disable[1]: 'tilde' matches no instance"),
        ("disabled: [tiled]", "unknown field 'disabled' (did you mean 'disable'?)"),
        ("instances:\n- */t8", "line 2: "),
        pytest.param(f"disable: ['{'[' * 2**20}']", "the limit of 256 characters", id="long"),
        (ROWS.replace("32", "64"), "tiled/cpu-generic/t64 matches no instance"),
        (
            ROWS.replace("32]", "32], unroll: true"),
            "which only its plugin's own catalog can change",
        ),
    ],
)
def test_a_mistake_in_a_users_catalog(write, text, message):
    with pytest.raises(ckreg.FileError) as caught:
        ckreg.Factory(registry_of(write(ROWS, "rows.yaml")), catalog=write(text))
    assert message in str(caught.value)


def test_rows_given_in_python_may_hold_any_text():
    class Labelled(Matmul):
        class Params(ckreg.Params, frozen=True):
            label: str
            eps: float

    plugin = plugin_of(Labelled, params={"label": "😀", "eps": 1e-7})
    (instance,) = ckreg.Registry(only=[]).register(plugin, "labelled").instances
    assert instance.params == Labelled.Params("😀", 1e-7)


def test_a_disabled_instance_cannot_be_pinned(write):
    chosen = ckreg.Factory(registry_of(write(ROWS, "rows.yaml")), catalog=write("disable: [tiled]"))
    with pytest.raises(ckreg.ArgumentError, match="the catalog leaves out"):
        chosen.instance("tiled/cpu-generic/t8")


def test_instances_yaml_is_what_is_installed():
    listed = []
    for path in ROOT.glob("plugins/*/instances.yaml"):
        own = ckreg.Factory(factory().registry, catalog=path).instances()
        assert {instance.family for instance in own} == {path.parent.name}
        listed += own
    families = {instance.family for instance in listed}
    assert families == {"xdl_grouped", "wmma_fixed_nk", "wmma_contraction", "fused_moe"}
    assert set(listed) == {each for each in factory().instances() if each.family in families}


def test_a_row_that_was_not_compiled_says_to_rebuild(write):
    family = type(
        own_factory().resolve(GroupedGemmProblem(dtype="f32", m=1, n=1, k=1))[0].implementation
    )
    rows = yaml.safe_load(family.catalog().read_bytes())["instances"]
    row = next(row for row in rows if "cpu-generic" in row["target"] and "mr" in row["params"])
    edited = row | {"target": "cpu-generic", "params": row["params"] | {"mr": 1}}
    with pytest.raises(ckreg.PluginError, match=r"was not compiled .* rebuild the plugin"):
        ckreg.Registry(only=[]).register(plugin_of(family, **edited))
