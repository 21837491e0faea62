"""The rates that a step's time is estimated from, and the file in which `make gpu` leaves those that it measured."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from manyheads.config.reading import validate
from manyheads.config.section import Section
from manyheads.errors import UserError
from manyheads.files import write_text

_FORMAT = "manyheads-rates-1"
_MOST_FILE_BYTES = 1 << 16

# The bounds are far outside any machine's figures. They keep the estimates' arithmetic finite.
_Ratio = Annotated[float, Field(ge=1e-9, le=1e4)]
_Size = Annotated[float, Field(ge=0, le=1e9)]
_Seconds = Annotated[float, Field(ge=0, le=100)]
_Speed = Annotated[float, Field(ge=1, le=1e15)]


class Rates(Section):
    """What a GPU and its host achieve in practice. A rate that is given was measured, and the others are assumed.

    The defaults are round figures from general experience of these GPUs. None was fitted to a run of this trainer.
    """

    product_share: _Ratio = 0.75  # of the datasheet's peak, for very large matrices
    half_speed_width: _Size = 256  # a product of matrices this narrow reaches half of that
    half_speed_tokens: _Size = 512  # and so does one over this few tokens
    fp32_slowdown: _Ratio = 16  # of a product, against one in 16 bits
    memory_share: _Ratio = 0.75  # of the datasheet's bandwidth of memory
    link_share: _Ratio = 0.75  # of the bandwidth between a node's GPUs
    network_share: _Ratio = 0.75  # of the bandwidth between nodes
    hop_seconds: _Seconds = 5e-6  # the latency from one rank of a ring to the next
    layer_host_seconds: _Seconds = 1.2e-3  # Python and launches for a layer's forward and backward pass
    collective_host_seconds: _Seconds = 6e-5  # to launch one collective
    step_host_seconds: _Seconds = 5e-3  # all that the host does in a step, outside the passes
    # ZeRO 3 slices a layer's gradients once for each shard, in Python. On a CPU that was timed at 1.3 ms for 8 shards,
    # 9 ms for 64 and 79 ms for 512.
    shard_host_seconds: _Seconds = 1.5e-4
    pcie_bytes_per_second: _Speed = 20e9  # between the GPU and pinned memory
    host_adam_per_second: _Speed = 3e8  # the parameters that one rank's cores update, under offload

    @property
    def measured(self) -> dict[str, float]:
        """The rates that were given, by name."""
        return self.model_dump(exclude_unset=True)

    @property
    def assumed(self) -> dict[str, float]:
        """The rates that have their defaults, by name."""
        return self.model_dump(exclude=self.model_fields_set)


class RatesFile(Section):
    """Measured rates, with the GPU whose datasheet their shares refer to."""

    format: Literal["manyheads-rates-1"] = "manyheads-rates-1"
    gpu: str  # as the driver names it
    gpu_memory: Annotated[float, Field(gt=0, le=1e6)]  # GiB
    torch: str  # its version
    rates: Rates

    def write(self, path: Path) -> None:
        """Store the measured rates only, so that a reader can tell them from the assumed ones."""
        content = self.model_dump() | {"rates": self.rates.measured}
        write_text(path, json.dumps(content, indent=2) + "\n")


def read_rates(path: Path) -> RatesFile:
    """Read a file that `make gpu` wrote, and refuse any other."""
    advice = "`make gpu` writes one, as gpu-rates.json"
    with path.open("rb") as file:
        text = file.read(_MOST_FILE_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise UserError(f"{path} is damaged, or is not a file of rates: it cannot be read as JSON. {advice}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise UserError(f"{path} is not a file of rates: its `format` must be {_FORMAT}. {advice}")
    return validate(RatesFile, content, path)
