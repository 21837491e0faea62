"""Alerts through Apprise, which is the extra `alerts`. A batch script runs this with a title and a text."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from manyheads.errors import UserError

ALERTS_VARIABLE = "MANYHEADS_ALERTS"  # the addresses, one on each line. They hold secrets


def check_addresses(addresses: Sequence[str]) -> None:
    """Refuse addresses that Apprise does not know, or any at all if it is not installed."""
    if not addresses:
        return
    if not find_spec("apprise"):
        raise UserError("the cluster file's alerts need an extra: in manyheads' folder, run pip install '.[alerts]'")
    import apprise

    for number, address in enumerate(addresses):
        if not apprise.Apprise().add(address):
            raise UserError(f"the cluster file's alerts.{number} is not an address that Apprise knows")


def send(title: str, text: str) -> bool:
    """Send an alert to every address, and return whether all took it."""
    import apprise

    return bool(apprise.Apprise(os.environ[ALERTS_VARIABLE].split("\n")).notify(text, title))


if __name__ == "__main__" and not send(*sys.argv[1:]):
    sys.exit("warning: an alert could not be sent")
