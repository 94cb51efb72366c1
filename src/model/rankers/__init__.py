"""Rankers: each maps features to the log of real time over the analytical estimate, in both timing styles."""

from collections.abc import Callable, Mapping

from ...backends.base import Array
from .base import Ranker
from .network import Network
from .trees import Trees

LOADERS: dict[str, Callable[[Mapping[str, Array]], Ranker]] = {"network": Network, "trees": Trees}
