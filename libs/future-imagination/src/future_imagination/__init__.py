"""Future queries, a decoder and a frozen DINO target: imagine the next second in feature space."""

from future_imagination.cache import CachedTarget, Frame
from future_imagination.errors import InputError
from future_imagination.head import FutureHead, ImaginationConfig
from future_imagination.loss import LossConfig, future_loss
from future_imagination.metrics import FeatureMetrics, feature_metrics
from future_imagination.pca import pca_colors
from future_imagination.target import DinoTarget, TargetConfig, TargetShape

__all__ = [
    "CachedTarget",
    "DinoTarget",
    "FeatureMetrics",
    "Frame",
    "FutureHead",
    "ImaginationConfig",
    "InputError",
    "LossConfig",
    "TargetConfig",
    "TargetShape",
    "feature_metrics",
    "future_loss",
    "pca_colors",
]
