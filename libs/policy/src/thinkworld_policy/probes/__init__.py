"""The paper's analyses: a model and samples in, arrays out.

Each analysis samples its own CoDs, unless it is given those of `write_cods`. Samples are read `batch` at a
time, so a sequence that decodes them on demand keeps memory flat.
"""

from thinkworld_policy.probes.attention import AttentionMaps, attention_maps
from thinkworld_policy.probes.cods import Cods, write_cods
from thinkworld_policy.probes.imagining import CONDITIONS
from thinkworld_policy.probes.paths import DecodedPaths, decode_cods, decoded_paths, path_error
from thinkworld_policy.probes.pca import FeatureColors, feature_colors
from thinkworld_policy.probes.rollout import ImaginingPolicy, RolloutImagination
from thinkworld_policy.probes.similarity import Similarities, similarities
from thinkworld_policy.probes.states import DIRECTIONS, ThoughtStates, thought_states

__all__ = [
    "CONDITIONS",
    "DIRECTIONS",
    "AttentionMaps",
    "Cods",
    "DecodedPaths",
    "FeatureColors",
    "ImaginingPolicy",
    "RolloutImagination",
    "Similarities",
    "ThoughtStates",
    "attention_maps",
    "decode_cods",
    "decoded_paths",
    "feature_colors",
    "path_error",
    "similarities",
    "thought_states",
    "write_cods",
]
