"""DynamicResources: allocates devices to a pod's ResourceClaims. See docs/devices.md."""

from workers.model.kinds import DEVICE_KINDS
from workers.plugins import Plugin
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.binding import DeviceBinder
from workers.plugins.dynamic_resources.claims import ClaimsExist
from workers.plugins.dynamic_resources.filtering import (
    Deallocation,
    DevicesFit,
    EarlierSubrequests,
)

PLUGIN = Plugin(
    "DynamicResources",
    filter=DevicesFit,
    score=EarlierSubrequests,
    args=DynamicResourcesArgs,
    pre_enqueue=ClaimsExist,
    post_filter=Deallocation,
    reserve=DeviceBinder,
    pre_bind=DeviceBinder,
    kinds=tuple(DEVICE_KINDS.values()),
    indexes=(Devices,),
)
