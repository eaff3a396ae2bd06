"""What the tests of instances share."""

from xml.etree import ElementTree

from splice import hostdev

XML = "<domain type='kvm'><os><type machine='q35'>hvm</type></os><devices>{}</devices></domain>"
BARE = XML.format("")


def disk(path):
    return f"<disk type='file'><source file='{path}'/><target dev='vda' bus='virtio'/></disk>"


class Guests:
    """The client, with each operation awaited."""

    def __init__(self, client):
        self.client = client

    def flavor(self, name, vcpus=4, ram=4096, disk=0, **specs):
        """In a key, __ stands for : and a final _N for .N."""
        keys = {k: (f"{k[:-2]}.{k[-1]}" if k[-2:] in ("_0", "_1") else k).replace("__", ":") for k in specs}
        return self.client.create_flavor(name, vcpus, ram, disk, {keys[key]: value for key, value in specs.items()})

    def create(self, name, flavor, xml=BARE, **options):
        made = self.client.finish(self.client.create_instances(name, flavor, xml, **options)[0], 300)
        assert made.failure is None and made.progress is None, made
        return made

    def act(self, name, action, fails=None, **change):
        ended = self.client.finish(self.client.act(name, action, **change), 300)
        assert ended.progress is None and (fails in ended.failure if fails else not ended.failure), ended
        return ended

    def delete(self, name):
        assert self.client.finish(self.client.delete_instance(name), 300) is None


def parts(instance):
    return {str(each.handle.uuid or each.handle.address) for each in instance.bindings}


def parts_in(xml):
    return set(hostdev.parts(ElementTree.fromstring(xml)))


def node_of_each_device(xml):
    """The guest node of each host device, by the buses between it and the root."""
    root = ElementTree.fromstring(xml)
    buses = {int(each.get("index")): each for each in root.iterfind("devices/controller[@type='pci']")}

    def node(element):
        address = element.find("address")
        bus = None if address is None else buses.get(int(address.get("bus"), 0))
        return None if bus is None else int(n) if (n := bus.findtext("target/node")) else node(bus)

    return {part: node(each) for each in root.iterfind("devices/*") for part in hostdev.parts(each)}
