"""The device, precision and cluster that a recipe or a command selects."""

from typing import TYPE_CHECKING

from pluton.core.settings import DeviceChoice, Precision, Settings
from pluton.distributed.cluster import Cluster

if TYPE_CHECKING:
    from pluton.device import Device


class Hardware(Settings):
    device: DeviceChoice = "auto"
    precision: Precision = "auto"
    cluster: Cluster | None = None

    def select_device(self) -> "Device":
        from pluton.device import choose_device

        return choose_device(self.device, self.precision)
