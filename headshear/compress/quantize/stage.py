"""Quantising, the last stage of a job: from a model to the tensors of a file that has at most a given size."""

from typing import Any

from headshear.calibration.sequences import Sequences, held_count, warn_if_too_few
from headshear.compress.quantize import finishing
from headshear.compress.quantize.choosing import types_within
from headshear.compress.quantize.extras import plainly_rounded
from headshear.compress.quantize.matrices import EXTRA
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.quantize.storage import Storage, Types, weights_in
from headshear.models import Model
from headshear.models.experts import as_parameter
from headshear.system import InputError, RunError, warn
from headshear.system.devices import is_finite
from headshear.system.disk_cache.mapped import release, stored


def require_finite_weights(model: Model) -> None:
    """Calibration passes over a NaN that no token reaches, and rounding would not."""
    for name, values in model.named_parameters():
        if not is_finite(values):
            row = int(values.isfinite().logical_not().nonzero()[0, 0])
            raise InputError(
                f"row {row:,} of {name} holds NaN or infinite values. Mend it, or make them zero.", "model"
            )
        release()


class Quantizing:
    """One calibration, from which any number of files are made. The model is left as it was."""

    def __init__(self, model: Model, sequences: Sequences, storage: Storage, prefer: str, finish: bool) -> None:
        self.model, self.sequences, self.storage, self.prefer, self.finish = model, sequences, storage, prefer, finish
        self.matrices = [matrix for group in storage.groups(model) for matrix in group]
        warn_if_too_few(sequences.tokens.numel(), max(own.shape[1] for own in self.matrices if own.site != EXTRA))
        self.quantizer = Quantizer(model, sequences, storage)
        if unfit := [matrix.name for matrix in self.matrices if not storage.types_for(matrix)]:
            warn(
                f"No allowed block type fits {len(unfit)} matrices, such as {unfit[0]}. They keep their bits.",
                public=True,
            )
        if unreached := self.quantizer.estimates.unreached:
            warn(
                f"Calibration sent no token to {unreached:,} of the experts, so they were rounded for text in general. "
                "More text, and more varied, would reach more of them.",
                public=True,
            )

    def types(self, size: int, roughly: bool = False) -> Types:
        """Those of the best file of at most `size` bytes, which must be possible."""
        return types_within(self.model, self.storage, self.quantizer.price, size, None if roughly else self.prefer)

    def _findings(self, types: Types, file_bytes: int) -> dict[str, Any]:
        model, matrices = self.model, self.matrices
        return {
            "format": self.storage.container.name,
            "file_bytes": file_bytes,
            "bits_per_weight": 8 * (file_bytes - self.storage.bytes_at(model, 0)) / weights_in(matrices),
            "estimated_kl_of_rounding": self.quantizer.predicted_kl(types),
            "held_out_sequences": held_count(*self.sequences.tokens.shape),
            "types": {own.name: types[own.name].name if own.name in types else "unrounded" for own in matrices},
        } | ({"unreached_experts": self.quantizer.estimates.unreached} if any(own.experts for own in matrices) else {})

    def rounded(self, types: Types) -> QuantizedModel:
        model, quantizer, container = self.model, self.quantizer, self.storage.container
        rescaled = {name: values.to(model.dtype) for name, values in quantizer.estimates.vectors.items()}
        for name in (own.name for own in self.matrices if own.name not in types and own.site != EXTRA):
            rescaled[name] = stored(model, as_parameter(model, name, quantizer.unrounded(name)).to(model.dtype))
        for name in (name for name, values in rescaled.items() if not is_finite(values)):
            raise RunError(f"The new {name} is not finite in {model.dtype}. Use more calibration text.")
        given, file_bytes = container.extras.items(), container.file_bytes(model, types)
        extras = {name: plainly_rounded(values, types[name], model.device) for name, values in given if name in types}
        findings = self._findings(types, file_bytes)
        quantized = QuantizedModel(model, quantizer.rounded(types), rescaled, file_bytes, findings, container, extras)
        if not (self.finish and findings["bits_per_weight"] < finishing.MOST_BITS):
            return quantized
        return finishing.finished(quantized, quantizer, types)
