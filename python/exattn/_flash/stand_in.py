"""Makes FlashAttention's module names lead to exattn's stand-ins."""

import importlib
import sys
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

_SUBMODULES = {
    "flash_attn": ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary"),
    "flash_attn_3": ("", ".flash_attn_interface"),
}
_MODULES = {package + name: f"exattn.{package}{name}" for package, names in _SUBMODULES.items() for name in names}
_MODULES["flash_attn_interface"] = "exattn.flash_attn_3.flash_attn_interface"
_MODULES["flash_attn_2_cuda"] = "exattn.flash_attn._extension"


class _Installed(Distribution):
    """Transformers and diffusers look for the package's metadata before they import it."""

    def __init__(self, package: str) -> None:
        self.package = package

    def read_text(self, filename: str) -> str | None:
        name, version = self.package.replace("_", "-"), sys.modules[self.package].__version__
        modules = [alias for alias, ours in _MODULES.items() if ours.split(".")[1] == self.package and "." not in alias]
        texts = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": "\n".join(modules)}
        return texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(DistributionFinder):
    def find_spec(self, *arguments: object) -> None:
        """The modules are in sys.modules already."""

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> list[Distribution]:
        wanted = context.name.lower().replace("-", "_") if context and context.name else None
        return [_Installed(package) for package in _SUBMODULES if wanted in (None, package)]


def take_names() -> None:
    modules = {alias: importlib.import_module(ours) for alias, ours in _MODULES.items()}
    for alias, module in modules.items():
        if sys.modules.get(alias, module) is not module:
            raise RuntimeError(f"{alias} has been imported already; call exattn.replace_flash_attn() before that")
    sys.modules.update(modules)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
