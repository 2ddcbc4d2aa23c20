"""Gatings that between them set every field, alone and together."""

from glu_ext.reference import Gating

GPT_OSS = Gating(beta=1.702, gate_limit=7, up_limit=7, up_offset=1)
GATINGS = {
    "beta": Gating(beta=0.6),
    "gpt_oss": GPT_OSS,
    "limits": Gating("gelu", gate_limit=1.5, up_limit=2),
    "gate_scale": Gating("gelu_tanh", gate_scale=0.3),
    "activation_limit": Gating(activation_limit=2.25),
    "negative_slope": Gating("leaky_relu", negative_slope=0.2, gate_scale=-2),
    "up_sigmoid": Gating("relu", up_activation="sigmoid"),
    "softcaps": Gating(gate_softcap=4, up_softcap=25),
    "everything": Gating(
        beta=1.3,
        gate_scale=0.7,
        gate_limit=5,
        up_limit=2.5,
        activation_limit=2,
        up_offset=-0.25,
        up_activation="sigmoid",
        gate_softcap=3,
        up_softcap=3.5,
    ),
}
