# mypy: warn-unused-ignores
"""What a type checker must accept and reject. `make lint` checks this file, and nothing runs it.

Each `type: ignore` marks a mistake, and is itself an error if the checker does not find that mistake.
"""

from typing import assert_type

import numpy as np
from torch import Tensor

import rotloss
from rotloss import nn


def modules(criterion: nn.KLDLoss) -> nn.Loss:
    criterion.tau = 2 * criterion.tau
    nn.KLDLoss(taux=1)  # type: ignore[call-arg]
    nn.KLDLoss(fun="ln")  # type: ignore[arg-type]
    nn.EELLoss(tsize=0.5)  # type: ignore[arg-type]
    nn.EllipticLoss()  # type: ignore[attr-defined]
    return nn.KLDLoss(tau=1, reduction="sum")


def arrays(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    assert_type(rotloss.skew_iou(tensor, tensor), Tensor)
    rotloss.skew_iou(tensor, tensor, mode="giou")  # type: ignore[call-overload]
    return rotloss.nms(array, array, 0.5)
