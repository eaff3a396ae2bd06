"""Simulated NVIDIA cards, and what a user does with them."""

import copy
import uuid

from splice.client import Client
from splice.model.vgpu import class_of
from splice.sim.vgpu import Instance
from tests.harness import until


def card(board, mode="equal", vfs=0, vendor_vfio=False, selector=""):
    return f"""
        [[card]]
        address = "BUS:00.0"
        id = "10de:2235"
        kind = "gpu"
        board = "{board}"
        max_vfs = {vfs}
        vendor_vfio = {str(vendor_vfio).lower()}
        [[device]]
        address = "BUS:00.0"
        vgpu = "{mode}"
        {selector}
    """


def still_creatable(kernel, address):
    """By class, how many more the simulated driver creates when it is asked until it refuses."""
    function, counts = kernel.functions[address], {}
    for kind in function.gpu.types:
        gpu, made = copy.deepcopy(function.gpu), 0
        for start in kind.profile.starts if kind.profile and gpu.mig else ():
            if gpu.can_cut(kind.profile, start):
                gpu.instances[-1 - start] = Instance(kind.profile, start)
        for parent in function.vfs or [function] * 64:
            made += gpu.create(f"probe-{made}", parent.address, kind)
        if made:
            counts[class_of(kind.name)] = made
    return counts


class Site:
    def __init__(self, url, token, host):
        self.admin, self.host, self.kernel = Client(url, token), host, host.kernel

    def devices(self):
        return sorted(self.admin.devices(self.host.name), key=lambda device: device.address)

    def free(self, number=0):
        return {name: count for name, count in self.devices()[number].free.items() if count}

    def profile(self, *names):
        return self.admin.create_profile(uuid.uuid4().hex, [{f"resources:{name}": 1} for name in names])

    def ask(self, *names):
        return self.admin.create_request(self.profile(*names).name, self.host.name)

    def take(self, *names):
        asked = self.ask(*names)
        request = until(lambda: (now := self.admin.request(asked.uuid)).state != "preparing" and now, pause=0.005)
        assert request.state == "bound", request.detail
        return request

    def release(self, request):
        self.admin.delete_request(request.uuid)
        until(lambda: all(u.state == "bound" for device in self.devices() for u in device.units), pause=0.005)

    def vgpus(self):
        """What the simulated driver has: by UUID or VF, the card, the type, the parent and the place."""
        with self.kernel.changed:
            return {
                name: (function.address, each.type.name, each.parent, getattr(instance, "start", each.place))
                for function in self.kernel.functions.values()
                if function.gpu
                for name, each in function.gpu.vgpus.items()
                for instance in [function.gpu.instances.get(each.place)]
            }


def handles(request):
    return [binding.handle for binding in request.bindings]
