"""The two algorithms that give each layer a precision of the target."""

from dataclasses import replace

from pipeline.graph import Model
from pipeline.plan.scheme import Scheme
from pipeline.plan.weights import with_rounded_weights
from pipeline.targets import onert
from stages.quantize.onert import rounding_once
from stages.quantize.step import Step

_PRECISION_KEYS = (
    *("input_model_dtype", "output_model_dtype", "granularity", "weight_bits"),
    *("layer_params", "quant_config"),
)


class _SchemeStep(Step):
    takes_float = True

    def check(self, model: Model, *, first: bool) -> None:
        self.require_float(model)
        Scheme.of(self.config, model, self.target)


class QuantizeWithMinMax(_SchemeStep):
    keys = (
        *_PRECISION_KEYS,
        *("input_type", "output_type", "TF_style_maxpool", "save_min_max", "allow_float"),
    )

    def __call__(self, model: Model) -> Model:
        """Its work is in the plan, which is applied by now."""
        if self.target is onert.TARGET and self.config.guards:
            return model.replacing({op: [rounding_once(op)] for op in model.operators})
        return model


class QuantizeDequantizeWeights(_SchemeStep):
    """Weights stay float, but lie on their grid and carry it. Every other range is erased."""

    keys = _PRECISION_KEYS

    def __call__(self, model: Model) -> Model:
        stale = (t for t in model.tensors if t.is_float and (t.grid or t.recorded))
        model = model.rewired({t: replace(t, grid=None, recorded=None) for t in stale})
        return with_rounded_weights(model, Scheme.of(self.config, model, self.target).precision)
