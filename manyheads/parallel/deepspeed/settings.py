"""A run's config as DeepSpeed's."""

from typing import Any

from manyheads.config.model import ModelConfig
from manyheads.config.parallel import ParallelConfig
from manyheads.config.train import Precision

FEWEST_IN_A_BUCKET = 1 << 22  # a smaller exchange is mostly latency


def bucket_size(model: ModelConfig, tensor: int, layers: int = 1) -> int:
    """Elements that are reduced at once. ZeRO 3 holds about three copies of them, and DeepSpeed's default is 5e8."""
    return min(max(layers * 4 * model.d_model * model.d_ff // tensor, FEWEST_IN_A_BUCKET), 1 << 27)


def gathered_size(model: ModelConfig, tensor: int) -> int:
    """Elements of the weights that ZeRO 3 may hold whole, ahead of their use."""
    return bucket_size(model, tensor, layers=4)


def zero_stage(asked: int, data_ranks: int) -> int:
    """One data rank has no weights to gather, and stage 3 would wait for the device at each of them."""
    return asked if data_ranks > 1 else min(asked, 2)


def deepspeed_settings(
    parallel: ParallelConfig, model: ModelConfig, clip_norm: float | None, precision: Precision, data_ranks: int
) -> dict[str, Any]:
    """Return the config of DeepSpeed's engine."""
    bucket = bucket_size(model, parallel.tensor)
    gathered = gathered_size(model, parallel.tensor)
    return {
        # Placeholders: micro-batches are sized in tokens, and their count is set at each step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": clip_norm or 0.0,
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 16, "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": zero_stage(parallel.zero, data_ranks),
            "overlap_comm": True,  # on a second stream, beside the backward pass
            "memory_efficient_linear": False,  # it patches torch for the whole process; `zero3.py` has our way
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": gathered // 4,
            "stage3_max_live_parameters": gathered,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,  # one that is kept whole costs a collective of its own each step
            "sub_group_size": bucket,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},
    }
