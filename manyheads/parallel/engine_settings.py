"""A run's config as DeepSpeed's."""

from typing import Any

from manyheads.config.schema import Config, ModelConfig, Precision


def bucket_size(model: ModelConfig, tensor: int) -> int:
    """Elements that are reduced at once: a few layers'. DeepSpeed's default is 5e8, whatever the model."""
    return min(max(16 * model.d_model * model.d_ff // tensor, 1 << 22), 1 << 27)


def works_in_place(zero: int, offload: bool, is_fp32: bool, on_gpu: bool) -> bool:
    """Whether `InPlaceZero` takes the place of DeepSpeed's buckets."""
    return is_fp32 and zero == 1 and not (on_gpu or offload)


def deepspeed_settings(config: Config, precision: Precision, on_gpu: bool) -> dict[str, Any]:
    parallel, bucket = config.parallel, bucket_size(config.model, config.parallel.tensor)
    return {
        # Placeholders: micro-batches are sized in tokens, and their count is set at each step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optimizer.clip_norm or 0.0,
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 16, "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": parallel.zero,
            "reduce_scatter": parallel.zero == 3,  # in stages 1 and 2 it is the same all-reduce, with more copies
            "overlap_comm": on_gpu and parallel.pipeline == 1,  # on a second stream, beside the backward pass
            "contiguous_gradients": not works_in_place(parallel.zero, parallel.offload, precision == "fp32", on_gpu),
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket // 4,
            "stage3_max_live_parameters": bucket,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": config.model.d_model,  # norms and biases
            "sub_group_size": bucket,
            **({"offload_optimizer": {"device": "cpu"}} if parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam needs a compiler
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},
    }
