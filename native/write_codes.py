"""Writes include/ckreg/codes.h from the tables in ckreg/cores/_codes.py."""

from collections.abc import Iterable
from pathlib import Path

from ckreg.cores._codes import DTYPES, GATES, OPS, DType, Gate, Op

HEADER = Path(__file__).parent / "include/ckreg/codes.h"
Rows = Iterable[DType | Op | Gate]


def any_of(enum: str, rows: Rows) -> str:
    return " || ".join(f"x == {enum}::{row.enumerator}" for row in rows)


def predicate(name: str, enum: str, rows: Rows) -> str:
    return f"CKREG_INLINE constexpr bool {name}({enum} x) {{\n  return {any_of(enum, rows)};\n}}\n"


def enumeration(enum: str, rows: Rows) -> str:
    members = "".join(f"  {row.enumerator} = {row.code},\n" for row in rows)
    return f"enum class {enum} : int64_t {{\n{members}}};\n" + predicate("is_named", enum, rows)


def size_of() -> str:
    """Each code's power of two as an octal digit: on a GPU a switch takes more registers."""
    digits = sum(row.size.bit_length() - 1 << 3 * row.code for row in DTYPES.values())
    body = f"return 1 << (0{digits:o}u >> 3 * int(x) & 7);"
    return f"CKREG_INLINE constexpr int size_of(DType x) {{\n  {body}\n}}\n"


def header() -> str:
    dtypes, ops = DTYPES.values(), OPS.values()
    halves = [row for row in dtypes if row.kind == "floating" and row.size == 2]
    parts = [
        "// Made by native/write_codes.py from the tables in ckreg/cores/_codes.py. Edit those.\n",
        '#pragma once\n\n#include <cstdint>\n\n#include "ckreg/inline.h"\n\n',
        "// clang-format off\nnamespace ckreg {\n\n",
        enumeration("DType", dtypes),
        predicate("is_half", "DType", halves),
        *(
            predicate(f"is_{kind}", "DType", [row for row in dtypes if row.kind == kind])
            for kind in ("floating", "integer", "complex")
        ),
        size_of(),
        "\n",
        enumeration("Op", ops),
        predicate("reads_tensor", "Op", [row for row in ops if row.reads_tensor]),
        *(
            predicate(f"is_{kind}", "Op", [row for row in ops if row.kind == kind])
            for kind in ("affine", "activation", "format")
        ),
        "\n",
        enumeration("Gate", GATES.values()),
        "\n}  // namespace ckreg\n// clang-format on\n",
    ]
    return "".join(parts)


if __name__ == "__main__":
    HEADER.write_text(header(), "utf-8")
