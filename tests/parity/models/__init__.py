"""The tiny models by name. A family's file has its rows and the layout of its checkpoints."""

from tests.parity.models import (
    experts,
    fp8,
    fused,
    gemma,
    gpt_oss,
    hybrid,
    latent,
    llama,
    llama_variants,
    quantised,
    sigmoid_routers,
)

FAMILY_MODELS = (
    latent.MODELS
    | experts.MODELS
    | fp8.MODELS
    | fused.MODELS
    | gemma.MODELS
    | gpt_oss.MODELS
    | llama_variants.MODELS
    | sigmoid_routers.MODELS
)
ALL_MODELS = (
    llama.MODELS
    | llama.OUTLIER_MODELS
    | FAMILY_MODELS
    | fp8.WIDE_MODELS
    | quantised.MODELS
    | latent.MANY_HEADED_MODELS
    | hybrid.MODELS
    | hybrid.QUANTISED_MODELS
)
