"""What a model declares about its inputs and outputs."""

from dataclasses import dataclass

from fusewright.core.dtypes import DType


@dataclass(frozen=True)
class TensorSpec:
    """An unknown extent is None, or a name that equal extents share. None for an unknown rank."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        known = tuple(extent for extent in self.shape or () if isinstance(extent, int))
        return known if known == self.shape else None

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            declared == extent or not isinstance(declared, int)
            for declared, extent in zip(self.shape, shape, strict=True)
        )

    def describe(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
