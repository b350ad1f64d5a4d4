"""The block types that each matrix may take, within what the format holds, and what they save and lose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headshear.calibration.sites import EMBEDDINGS
from headshear.compress.allocation import UNCHANGED, Option
from headshear.compress.quantize.block_types import BlockType
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.matrices import EXTRA, Embeddings, Matrix, SharedInput, shared_inputs_in
from headshear.models import Model, layers_of
from headshear.system import InputError

Group = tuple[Matrix, ...]
Types = dict[str, BlockType]
# What a matrix loses in a type: an estimate of twice the KL divergence that it adds.
Errors = Callable[[Matrix, BlockType], float]


def weights_in(group: Sequence[Matrix]) -> int:
    return sum(matrix.shape[0] * matrix.shape[1] for matrix in group)


@dataclass(frozen=True)
class Storage:
    container: Container
    # The names of the types that the user allows. None allows all.
    allowed: Sequence[str] | None

    def types_for(self, matrix: Matrix) -> list[BlockType]:
        """Of the types that take the same bytes only the best, which a format lists first, is worth rounding to.

        A lattice is not comparable: it loses less on most matrices, and far more on some.
        """
        offered = self.container.types * (self.container.rounds_embeddings or matrix.site != EMBEDDINGS)
        by_bits: dict[tuple[float, int], BlockType] = {}
        for kind in offered:
            if kind.fits(matrix.shape) and kind.name in (self.allowed or [kind.name]):
                by_bits.setdefault((kind.bits, kind.vector), kind)
        return list(by_bits.values())

    def _changeable(self, found: list[SharedInput]) -> list[SharedInput]:
        """A scale moves between two parameters only if the file takes both from the model, in their own order."""
        frozen, kept = self.container.frozen, []
        for shared in found:
            ends = {matrix.name for matrix in shared.matrices}
            ends |= {shared.previous.weight, shared.previous.bias or ""} if shared.previous else set()
            is_free = frozen.isdisjoint(ends) and ends.isdisjoint(self.container.columns)
            if matrices := tuple(matrix for matrix in shared.matrices if matrix.name not in frozen):
                kept.append(SharedInput(matrices, shared.previous if is_free else None))
        return kept

    def parts(self, model: Model) -> list[list[SharedInput]]:
        """The pieces of work: each layer, and each of the embeddings that the format can round."""
        embeddings = [[one] for one in Embeddings.of(model).each if self.types_for(one.matrices[0])]
        return [*filter(None, map(self._changeable, [*map(shared_inputs_in, layers_of(model)), *embeddings]))]

    def groups(self, model: Model) -> list[Group]:
        """The matrices that take one type together."""
        found = [shared.matrices for part in self.parts(model) for shared in part]
        if self.container.fuses_projections:
            bound = tuple(matrix for group in found if self._is_bound(group) for matrix in group)
            return [*(group for group in found if not self._is_bound(group)), *([bound] if bound else [])]
        tensors = {name: names for names in self.container.merged for name in names}
        groups: dict[object, Group] = {}
        for matrix in (matrix for group in found for matrix in group):
            key = tensors.get(matrix.name, matrix.name)
            groups[key] = (*groups.get(key, ()), matrix)
        extras = self.container.extras.items()
        return [
            *groups.values(),
            *((Matrix(name, (len(own), own.shape[1]), EXTRA, slice(None)),) for name, own in extras),
        ]

    def _is_bound(self, group: Group) -> bool:
        return self.container.one_expert_type and bool(group[0].experts)

    def types_of(self, group: Group) -> list[BlockType]:
        """Those that all its matrices can take."""
        offers = [self.types_for(matrix) for matrix in group]
        kinds = [kind for kind in offers[0] if all(kind in own for own in offers)]
        if self._is_bound(group) and not kinds:
            widths = " and ".join(map(str, sorted({matrix.shape[1] for matrix in group})))
            raise InputError(
                f"{self.container.name} needs one type for all experts, and none that is allowed fits their "
                f"{widths} columns. Allow others, or use another format.",
                "types",
            )
        return kinds

    def is_lump(self, group: Group) -> bool:
        """Whether it is so large that each of its types is worth trying."""
        return group[0].site == EMBEDDINGS or self._is_bound(group)

    def smallest_types(self, model: Model) -> Types:
        offers = {
            matrix.name: kinds for group in self.groups(model) for kinds in [self.types_of(group)] for matrix in group
        }
        return {name: min(kinds, key=lambda kind: kind.bits) for name, kinds in offers.items() if kinds}

    def least_bytes(self, model: Model) -> int:
        return self.container.file_bytes(model, self.smallest_types(model))

    def plain_width(self, model: Model) -> int:
        """The bytes of a weight that is not rounded."""
        types = self.smallest_types(model)
        matrices = [matrix for group in self.groups(model) for matrix in group if matrix.name in types]
        saved = self.container.file_bytes(model, {}) - self.least_bytes(model)
        taken = saved + sum(types[matrix.name].bytes(matrix.shape) for matrix in matrices)
        return 4 if taken > 3 * weights_in(matrices) else 2

    def bytes_at(self, model: Model, bits: float) -> int:
        """The file's size when its matrices take `bits` a weight, scales included."""
        types = self.smallest_types(model)
        matrices = [matrix for group in self.groups(model) for matrix in group]
        width = self.plain_width(model)
        now = sum(types[m.name].bytes(m.shape) if m.name in types else width * weights_in([m]) for m in matrices)
        return self.least_bytes(model) - now + int(bits * weights_in(matrices) / 8)

    def menus(self, model: Model, errors: Errors) -> dict[Group, list[Option]]:
        width = self.plain_width(model)

        def option(group: Group, kind: BlockType) -> Option:
            saved = width * weights_in(group) - sum(kind.bytes(matrix.shape) for matrix in group)
            return Option(kind, saved, sum(errors(matrix, kind) for matrix in group))

        return {
            group: [UNCHANGED] * (not self._is_bound(group)) + [option(group, kind) for kind in self.types_of(group)]
            for group in self.groups(model)
        }
