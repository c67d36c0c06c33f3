"""Fused expert layer instances."""

from pathlib import Path

import ckreg

from ._family import FusedMoe

CKREG_API_VERSION = 1


@ckreg.hookimpl
def ckreg_families() -> list[type[ckreg.Family]]:
    return [FusedMoe]


@ckreg.hookimpl
def ckreg_catalog() -> Path:
    return FusedMoe.catalog()
