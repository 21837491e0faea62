"""What BERT puts between its last layer and the output matrix. Each is small, and whole on every tensor rank."""

from torch import Tensor, nn

from manyheads.backends.generic import Backend
from manyheads.config.resolved import ModelSpec
from manyheads.model.feed_forward.dense import activated
from manyheads.model.norms import new_norm
from manyheads.parallel.parameters import ZEROS, new_parameter, xavier


class Pooler(nn.Module):
    """For a text's label."""

    def __init__(self, config: ModelSpec, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.weight = new_parameter((config.d_model, config.d_model), xavier(config.d_model, config.d_model))
        self.bias = new_parameter((config.d_model,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.weight, self.bias).tanh()


class MaskedHead(Pooler):
    """For hidden pieces."""

    def __init__(self, config: ModelSpec, backend: Backend) -> None:
        super().__init__(config, backend)
        self.activation, self.norm = "gelu" if config.is_gated else config.activation, new_norm(config, backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(activated(self.backend.linear(x, self.weight, self.bias), self.activation, self.backend, self))


TRANSFORMS = {"pooler": Pooler, "masked": MaskedHead}
