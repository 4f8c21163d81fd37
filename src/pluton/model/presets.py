"""Architectures to train from scratch: Granite's sizes, small presets, or custom dimensions."""

from typing import Any, Self

from pydantic import model_validator

from pluton.core.errors import format_suggestion
from pluton.core.settings import Count, Length, Positive, Settings, make_key_error

BASE_WIDTH = 256  # the width at which muP leaves learning rates and initializations unscaled
EMBEDDING_MULTIPLIER = 12.0
GRANITE_VOCAB_SIZE = 100_352

_DIMENSIONS = ("hidden_size", "layers", "heads", "kv_heads", "mlp_size")
_GRANITE = {
    "3b": ((2560, 40, 40, 8, 8192), 0.22, 1e7),
    "8b": ((4096, 40, 32, 8, 12800), 0.22, 1e7),
    "30b": ((4096, 64, 32, 8, 32768), 0.175, 5e7),
}
# Pluton's presets, named for their non-embedding parameter count.
_SMALL = {
    "pluton-1m": ((128, 4, 4, 2, 512), 512),
    "pluton-5m": ((256, 6, 4, 2, 768), 512),
    "pluton-25m": ((512, 8, 8, 2, 1536), 1024),
    "pluton-100m": ((768, 16, 12, 4, 2048), 2048),
    "pluton-1b": ((2048, 24, 32, 8, 5632), 4096),
}
PRESETS: dict[str, dict[str, Any]] = {
    **{
        name: dict(zip(_DIMENSIONS, sizes, strict=True), context=context)
        for name, (sizes, context) in _SMALL.items()
    },
    **{
        f"granite-{release}-{size}": dict(
            zip(_DIMENSIONS, sizes, strict=True),
            vocab_size=GRANITE_VOCAB_SIZE,
            rope_theta=theta,
            embedding_deviation=0.1,
            tied=release == "4.1",
            residual_multiplier=residual,
        )
        for release in ("4.1", "4.2")
        for size, (sizes, residual, theta) in _GRANITE.items()
    },
}


def compute_residual_multiplier(layers: int) -> float:
    """Returns a multiplier fitted to the released Granite models."""
    return round(1.4 / layers**0.5, 3)


class Architecture(Settings):
    """A preset supplies defaults, which the other keys override."""

    preset: str | None = None
    tokenizer: str | None = None  # a directory or hub id; None uses the `tokenizer` stage
    hidden_size: Count
    layers: Count
    heads: Count
    kv_heads: Count | None = None
    mlp_size: Count | None = None
    vocab_size: Count | None = None  # None uses the tokenizer's size
    context: Length = 4096
    rope_theta: Positive = 10_000.0
    # As in Granite 4.2, an untied model has its multipliers folded into its weights.
    tied: bool = True
    residual_multiplier: Positive | None = None
    # With Granite's 0.1, a new model predicts that each token repeats, which slows a short run.
    embedding_deviation: Positive = 0.02

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict) or (name := values.get("preset")) is None:
            return values
        if str(name) not in PRESETS:
            raise make_key_error(
                "preset", f"`{name}` is unknown. {format_suggestion(str(name), PRESETS)}"
            )
        preset = dict(PRESETS[name])
        if "layers" in values or not (preset | values).get("tied", True):
            preset.pop("residual_multiplier", None)
        return preset | values

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise make_key_error("heads", "must divide `hidden_size` into heads of an even size.")
        if self.residual_multiplier and not self.tied:
            raise make_key_error("residual_multiplier", "needs `tied`: an untied model has none.")
        if self.heads % (self.kv_heads or self.heads):
            raise make_key_error("kv_heads", "must divide `heads`.")
        return self

    def build_hf_config(self, tokenizer_size: int) -> dict[str, Any]:
        """Returns the contents of config.json."""
        multipliers = {
            "embedding_multiplier": EMBEDDING_MULTIPLIER,
            "residual_multiplier": self.residual_multiplier
            or compute_residual_multiplier(self.layers),
            "logits_scaling": self.hidden_size / BASE_WIDTH,
        }
        return {
            "architectures": ["GraniteForCausalLM"],
            "model_type": "granite",
            "vocab_size": self.vocab_size or tokenizer_size + -tokenizer_size % 64,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size or 3 * self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads or self.heads,
            "max_position_embeddings": self.context,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "rope_theta": self.rope_theta,  # for readers that predate transformers 5
            "rms_norm_eps": 1e-5,
            "hidden_act": "silu",
            "initializer_range": 0.1,
            "embedding_initializer_range": self.embedding_deviation,
            "tie_word_embeddings": self.tied,
            "attention_multiplier": self.heads / self.hidden_size,
            "bos_token_id": None,
        } | (multipliers if self.tied else dict.fromkeys(multipliers, 1.0))
