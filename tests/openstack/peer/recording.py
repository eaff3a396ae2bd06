"""Nova's fake hypervisor, which also writes down the accelerators that it is given, and can refuse to build."""

import json
from pathlib import Path

from nova import conf, exception
from nova.virt import fake


class RecordingDriver(fake.FakeDriverWithoutFakeNodes):
    def _record(self, instance, accel_info):
        Path(conf.CONF.state_path, f"{instance.uuid}.json").write_text(json.dumps(list(accel_info or ())))

    def spawn(self, context, instance, *args, accel_info=None, **kwargs):
        if Path(conf.CONF.state_path, "refuse").exists():
            raise exception.ComputeResourcesUnavailable(reason="told to refuse")
        self._record(instance, accel_info)
        super().spawn(context, instance, *args, accel_info=accel_info, **kwargs)

    def power_on(self, context, instance, network_info, block_device_info=None, accel_info=None, share_info=None):
        self._record(instance, accel_info)
        super().power_on(context, instance, network_info, block_device_info, accel_info, share_info)

    def reboot(self, context, instance, *args, accel_info=None, **kwargs):
        super().reboot(context, instance, *args, accel_info=accel_info, **kwargs)
        self._record(instance, accel_info)  # last, because that powers on without them
