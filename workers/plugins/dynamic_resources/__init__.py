"""DynamicResources: allocates devices to a pod's ResourceClaims. See docs/devices.md."""

from workers.framework.plugin import Plugin
from workers.model.kinds import DEVICE_KINDS
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.binding import DeviceBinder
from workers.plugins.dynamic_resources.claims import ClaimsExist
from workers.plugins.dynamic_resources.filtering import (
    Deallocation,
    DevicesFit,
    EarlierSubrequests,
)
from workers.state.devices import Devices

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
