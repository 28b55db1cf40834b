"""A place in a checkpoint's tree of names, and the layers whose weights lie there."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from common.errors import SetupError
from model_engine.backends.interface import Backend, Linear, Map
from model_engine.weights import Weight


@dataclass(frozen=True)
class Scope:
    backend: Backend
    names: Collection[str]  # of all the checkpoint's tensors
    prefix: str = ""
    delicate: bool = False

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def holding(self, module: str) -> "Scope":
        """The scope that has this module. Checkpoints of one family differ in what they wrap their modules in."""
        ending = f"{module}.weight"
        if (name := next((name for name in self.names if f".{name}".endswith(f".{ending}")), None)) is None:
            raise SetupError(f"The checkpoint has no tensor {ending}.")
        return replace(self, prefix=name.removesuffix(ending))

    def stack(self, name: str, count: int) -> list["Scope"]:
        """Numbered layers. An error in the last goes straight into the logits."""
        return [replace(self / name / str(i), delicate=self.delicate or i == count - 1) for i in range(count)]

    def with_care(self) -> "Scope":
        return replace(self, delicate=True)

    def tensor(self, name: str, *shape: int) -> Weight:
        return Weight(self.prefix + name, shape, self.delicate)

    def weight(self, module: str, *shape: int, biases: int = 0) -> Weight:
        bias = self.tensor(f"{module}.bias", biases) if biases else None
        return replace(self.tensor(f"{module}.weight", *shape), bias=bias)

    def linear(self, depth: int, *, biased: bool = False, **widths: int) -> Linear:
        """The named modules, with their outputs side by side."""
        weights = [self.weight(module, width, depth, biases=width * biased) for module, width in widths.items()]
        return self.backend.linear(*weights)

    def rms_norm(self, module: str, size: int, eps: float) -> Map:
        return self.backend.rms_norm(self.weight(module, size), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> Map:
        return self.backend.layer_norm(self.weight(module, size, biases=size), eps)
