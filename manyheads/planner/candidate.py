"""One way to lay out a run, and the keys of a config that spell it."""

import json
from typing import Any, NamedTuple, Self

from manyheads.config.schema import Config
from manyheads.parallel.timetable import Schedule
from manyheads.ranks.layout import Layout


class Candidate(NamedTuple):
    """One way to run a workload: values for the `parallel` keys, and for `train.micro_batch_tokens`."""

    tensor: int
    pipeline: int
    data: int
    zero: int
    offload: bool = False
    activation_checkpointing: bool = False
    micro_batch_tokens: int = 0
    expert: int = 1
    sequence: bool = False
    virtual_stages: int = 1
    shard_group: int | None = None
    activation_gib: float | None = None
    context: int = 1
    zero_bubble: bool = False
    activation_offload: bool = False
    cuts: tuple[int, ...] | None = None

    @classmethod
    def of(cls, config: Config, data: int) -> Self:
        """Return the candidate that a config spells out, with this count of data ranks."""
        settings = config.parallel.model_dump(include=set(cls._fields))
        settings.update(data=data, cuts=tuple(settings["cuts"]) if settings["cuts"] else None)
        return cls(**settings, micro_batch_tokens=config.train.micro_batch_tokens)

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor, self.pipeline, self.data, self.context)

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.gradient_ranks

    @property
    def gradient_ranks(self) -> int:
        """The count of data and context ranks, which sum their gradients."""
        return self.data * self.context

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.pipeline, self.virtual_stages, self.zero_bubble)

    @property
    def shards(self) -> int:
        """The count of ranks between which ZeRO divides a weight."""
        return self.shard_group or self.gradient_ranks

    def overrides(self, config: Config) -> list[str]:
        """Return the `key=value` words that give the config this candidate's settings.

        The keys from `expert` on are left out where both this and the config have their defaults.
        """
        configured = self.of(config, self.data)
        optional = self._fields[self._fields.index("expert") :]
        overrides = []
        for key, value in self._asdict().items():
            is_needless = key in optional and value == getattr(configured, key) == self._field_defaults[key]
            if not is_needless:
                overrides.append(as_override(key, value))
        return overrides

    def applied_to(self, config: Config) -> Config:
        """Return a copy of the config with this candidate's settings, and with `parallel.auto` off."""
        settings = self._asdict() | {"auto": False, "cuts": self.cuts and list(self.cuts)}
        train = config.train.model_copy(update={"micro_batch_tokens": settings.pop("micro_batch_tokens")})
        return config.model_copy(update={"train": train, "parallel": config.parallel.model_copy(update=settings)})


def as_override(key: str, value: Any) -> str:
    """Return a field of `Candidate` as a `key=value` that a shell takes as one word."""
    section = "train" if key == "micro_batch_tokens" else "parallel"
    return f"{section}.{key}={json.dumps(value, separators=(',', ':'))}"


def kept_values(config: Config) -> dict[str, Any]:
    """Return the fields of `Candidate` that the config sets, even to their defaults. `data: auto` sets none."""
    chosen = set(config.parallel.model_fields_set)
    if "micro_batch_tokens" in config.train.model_fields_set:
        chosen.add("micro_batch_tokens")
    data = config.parallel.data
    if data == "auto":
        chosen.discard("data")
        data = 1
    return {key: value for key, value in Candidate.of(config, data)._asdict().items() if key in chosen}
