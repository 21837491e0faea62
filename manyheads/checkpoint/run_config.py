"""The config that a command runs with, given what its run folder holds already."""

import logging
from contextlib import suppress

from manyheads.checkpoint.fine_tuning import with_starting_model
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder, fixed_changes
from manyheads.config.loading import Overrides, Source, earlier_editions, origin_of, read_values
from manyheads.config.schema import Config
from manyheads.errors import UserError

log = logging.getLogger(__name__)


def load_run_config(source: Source, overrides: Overrides = ()) -> Config:
    """A run that began under an earlier release keeps the values that the shipped configs had then."""
    values, name = read_values(source, overrides), origin_of(source)
    config = with_starting_model(values, name)
    run = RunFolder(config.run_dir)
    if not (run.is_ours and run.has_weights) or not any(
        fixed_changes(begun := run.read_config(WITHOUT_WATCHERS), config)
    ):
        return config
    for edition in earlier_editions():
        with suppress(UserError):  # then the run did not begin with this one
            earlier = with_starting_model(read_values(source, overrides, edition), name)
            if not any(fixed_changes(begun, earlier)):
                log.info("%s began with an earlier release's shipped configs, and keeps their values", run.path)
                return earlier
    return config
