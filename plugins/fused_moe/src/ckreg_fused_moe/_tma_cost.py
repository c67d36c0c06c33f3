from typing import Any, NamedTuple
import math
class Cut(NamedTuple):
    seconds: float
    splits: int
def best(params, target, layer):
    rows = layer.tokens*layer.top_k/layer.experts
    return Cut(1e-6*(1+abs(math.log(params.tile_m/(2*rows+8)))), 1)
