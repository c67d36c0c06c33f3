"""Write one family's template instantiations from a catalog.

It runs while a plugin is configured, where ckreg itself need not be installed.
"""

import argparse
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # which PYTHONSAFEPATH leaves out
from reader import Mistake, Reader

Row = dict[str, Any]


def alternatives(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_rows(path: Path, family: str) -> tuple[Row, list[Row]]:
    """The catalog and the family's rows. ckreg checks the rest when it loads them."""
    reader = Reader(path.read_bytes())
    rows = reader.value.get("instances")
    if not isinstance(rows, list):
        raise Mistake(None, "instances must be a list of rows")
    for index, row in enumerate(rows):
        if not (
            isinstance(row, dict)
            and isinstance(row.get("family"), str)
            and all(isinstance(target, str) for target in alternatives(row.get("target")))
            and isinstance(row.get("params", {}), dict)
        ):
            line = reader.lines[id(rows)][index]
            raise Mistake(line, "a row needs a family and a target, and its params are a mapping")
    return reader.value, [row for row in rows if row["family"] == family]


def expand(row: Row) -> Iterator[tuple[str, Row]]:
    params = row.get("params", {})
    for target in alternatives(row["target"]):
        for values in itertools.product(*map(alternatives, params.values())):
            yield target.strip().lower(), dict(zip(params, values, strict=True))


def member(name: str, value: Any) -> str:
    kind = "std::string_view" if isinstance(value, str) else "auto"
    return f"  static constexpr {kind} {name} = {json.dumps(value, ensure_ascii=False)};\n"


def symbol(target: str, params: Row) -> str:
    """Named by its values and not its position, so that a new row recompiles no other."""
    words = re.sub(r"\W", "_", "_".join(map(str, [target, *params.values()])), flags=re.ASCII)
    # The words alone would confuse a+b with a-b, and {m: 4} with {n: 4}.
    return f"{words}_{hashlib.sha256(json.dumps(params).encode()).hexdigest()[:6]}"


def instantiation(target: str, params: Row) -> str:
    name = symbol(target, params)
    members = "".join(member(*item) for item in {"target": target, **params}.items())
    return (
        f"\nnamespace {{\nstruct {name} {{\n{members}}};\n}}\n"
        f"ckreg::Kernel* make_{name}(const ckreg::Problem& problem) {{\n"
        f"  return make_kernel<{name}>(problem);\n}}\n"
    )


def table(instances: list[tuple[str, Row]], left_out: dict[str, str]) -> str:
    declarations = entries = ""
    for instance in instances:
        declarations += f"ckreg::Kernel* make_{symbol(*instance)}(const ckreg::Problem&);\n"
        entries += f"  {{{json.dumps(json.dumps(instance))}, make_{symbol(*instance)}}},\n"
    return (
        f'#include "ckreg/kernel.h"\n{declarations}'
        f"const ckreg::Compiled ckreg::kCompiled[] = {{\n{entries}  {{nullptr, nullptr}}}};\n"
        f"const char ckreg::kLeftOut[] = {json.dumps(json.dumps(left_out))};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalog", type=Path)
    parser.add_argument("family")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu-header")
    parser.add_argument("--cuda-header")
    parser.add_argument("--leave-out", nargs=2, action="append", default=[])
    options = parser.parse_args()

    try:
        catalog, rows = read_rows(options.catalog, options.family)
    except Mistake as mistake:
        sys.exit(mistake.within(str(options.catalog)))
    # As JSON, in which text is quoted and so can never be read back as a number.
    files = {"instances.yaml": json.dumps({**catalog, "instances": rows}, indent=2) + "\n"}
    left_out = dict(options.leave_out)
    instances: list[tuple[str, Row]] = []
    distinct = {symbol(*each): each for row in rows for each in expand(row)}
    for target, params in distinct.values():
        if target in left_out or not target.startswith(("cpu-", "sm_")):
            continue
        # A CPU target's instances share their packing code. CUDA instances compile side by side.
        if target.startswith("cpu-"):
            name, header = f"{target}.cpp", options.cpu_header
        else:
            name, header = f"{target}.{symbol(target, params)}.cu", options.cuda_header
        files.setdefault(name, f'#include <string_view>\n#include "{header}"\n')
        files[name] += instantiation(target, params)
        instances.append((target, params))
    files["table.cpp"] = table(instances, left_out)

    options.folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = options.folder / name
        if not path.exists() or path.read_text("utf-8") != text:  # or it would compile again
            path.write_text(text, "utf-8")
    print(";".join(name for name in files if name != "instances.yaml"), end="")


if __name__ == "__main__":
    main()
