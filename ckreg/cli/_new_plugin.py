"""ckreg new-plugin"""

import re
from pathlib import Path
from typing import Annotated

import typer

from ckreg._errors import ArgumentError
from ckreg.cli._common import load_registry
from ckreg.files._writing import saving

# The templates are working plugins. Their own name is replaced in paths and in text.
_TEMPLATES = Path(__file__).parents[1] / "templates"
_PLACEHOLDER = "myplugin"
_RESERVED = ("bundled", "all", "clean", "help", "install")  # ckreg's package and CMake's targets


def new_plugin(
    name: Annotated[str, typer.Argument(help="The plugin's name, which its family takes too.")],
    native: Annotated[bool, typer.Option("--native", help="C++ instead of NumPy.")] = False,
) -> None:
    """Write a working plugin project into the new folder ckreg-NAME."""
    if not re.fullmatch(r"[a-zA-Z]([-_]?[a-zA-Z0-9]){0,39}", name):
        raise ArgumentError(
            f"{name!r} cannot name a plugin: use up to 40 letters and digits, with a letter "
            "first and single - or _ between them"
        )
    project = Path(f"ckreg-{name}")
    if project.exists() or project.is_symlink():
        raise ArgumentError(f"{project} already exists; move it or choose another name")
    if name.lower() in _RESERVED:
        raise ArgumentError(f"the name {name} is reserved; choose another")
    taken = [word for plugin in load_registry().plugins for word in (plugin.name, *plugin.families)]
    if _module(name) in map(_module, taken):
        raise ArgumentError(f"the name {name} is taken by an installed plugin; choose another")

    def renamed(text: str) -> str:
        pattern = f"(ckreg_)?{_PLACEHOLDER}"
        return re.sub(pattern, lambda match: _module(name) if match[1] else name, text)

    with saving(project) as draft:
        for template in _TEMPLATES / "common", _TEMPLATES / ("native" if native else "python"):
            for source in sorted(template.rglob("*")):
                if source.is_file() and source.suffix != ".pyc":
                    path = draft / renamed(str(source.relative_to(template)))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(renamed(source.read_text("utf-8")), "utf-8")

    print(f"Wrote {project}. Next:")
    if native:
        print("  pip install scikit-build-core pybind11 cmake ninja")
    print(f"  pip install {'--no-build-isolation ' * native}./{project}")
    print(f"  ckreg check --plugin {name}")


def _module(name: str) -> str:
    return f"ckreg_{name.replace('-', '_').lower()}"
