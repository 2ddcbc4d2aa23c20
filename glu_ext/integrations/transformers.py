"""The MLPs of transformers that are spread over two modules."""

from .split_mlp import SplitMLP

# As in transformers 5.27.
_CLVP = SplitMLP(
    parent="b0000ad9db93500d484e27407c0e5984",  # ClvpEncoderMLP
    child="0a370eff6730504cde4e026f87d32f1c",  # ClvpGatedLinearUnit
    parts=lambda mlp: (mlp.fc1, mlp.dropout_layer, mlp.fc2),
    projections=("proj",),
)
_CPM_ANT = SplitMLP(
    parent="83414efe625ad2a9572e22773d7ae763",  # CpmAntFeedForward
    child="bbe201d3d6f1f29e4798c76401e032a5",  # CpmAntDenseGatedACT
    parts=lambda mlp: (mlp.w_in, mlp.dropout, mlp.w_out),
    projections=("w_0", "w_1"),
)

SPLIT_MLPS = (_CLVP, _CPM_ANT)
