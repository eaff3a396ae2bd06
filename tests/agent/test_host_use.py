"""Who uses a device, checked against this kernel's processes, device numbers and network namespaces.

The PCI functions are generated. Their interfaces are veth pairs in a private network namespace, and their device nodes
are created in a temporary directory and never opened for I/O.
"""

import contextlib
import errno
import os
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from splice.agent import namespaces, open_files
from splice.agent.config import Config
from splice.agent.machine import Fault, Linux
from splice.agent.open_files import require_all_processes_visible
from splice.agent.safety import Usage
from splice.cli.machine import app
from tests.agent.sysfs_tree import SysfsTree, create_drivers
from tests.harness import until

CARD = "0000:41:00.0"
NOVA_CLAIM = f'[pci]\ndevice_spec = {{"address": "{CARD}"}}'
HOSTDEV = "<hostdev><source><address domain='0' bus='0x41' slot='0' function='0'/></source></hostdev>"


class Host(Linux):
    """This machine's /proc and tools, with every other path under `root`."""

    def __init__(self, root):
        super().__init__()
        self.root, self.sysfs, self.files = root, SysfsTree(root / "sys"), SysfsTree(root)
        self.cleanup = contextlib.ExitStack()

    def _at(self, path):
        return path if path.startswith("/proc") else f"{self.root}{path}"

    def get_refusal(self, **settings):
        return create_drivers(self, {"address": CARD, **settings})[CARD].refusal()

    def create_node(self, path, major, minor, node_type=stat.S_IFCHR):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(self.root / path, node_type, os.makedev(major, minor))

    def start_process(self, *command, **options):
        process = self.cleanup.enter_context(subprocess.Popen(command, **options))
        self.cleanup.callback(process.kill)
        return process

    def hold_node(self, major, minor, name="sleep"):
        """A process has the device open under another path, as in a container."""
        self.create_node(path := f"container/{name}-{minor}", major, minor)
        (program := self.root / f"container/{name}").unlink(missing_ok=True)
        program.symlink_to(shutil.which("sleep"))
        descriptor = os.open(self.root / path, os.O_PATH)
        self.start_process(program, "60", pass_fds=[descriptor])
        os.close(descriptor)


@pytest.fixture
def host(tmp_path):
    try:
        require_all_processes_visible()
    except PermissionError as error:
        pytest.skip(error.strerror)
    machine = Host(tmp_path)
    with machine.cleanup:
        yield machine


@pytest.fixture
def nic(host):
    with Path("/proc/self/ns/net").open("rb") as original:
        os.unshare(os.CLONE_NEWNET)
        try:
            run_shell("ip link add eth1 type veth peer name peer1 && ip link set eth1 up && ip link set peer1 up")
            directory = host.sysfs.add_function(CARD, "15b3:1021", "020000", 7, "mlx5_core", sriov_totalvfs=4)
            host.sysfs.add_link("class/net/eth1", f"{directory}/net/eth1")
            assert host.get_refusal() is None  # its link-local address and routes are no use
            yield directory
        finally:
            os.setns(original.fileno(), os.CLONE_NEWNET)


@pytest.fixture
def drive(host):
    """Returns its directory. The block major is one that is reserved for local use, so no driver has it."""
    directory = host.sysfs.add_function(CARD, "144d:a826", "010802", 7, "nvme")
    host.sysfs.write_file(f"{directory}/nvme/nvme0/dev", "60:0")
    host.sysfs.write_file(f"{directory}/nvme/nvme0/nvme1n1/dev", "60:1")
    host.sysfs.add_link("class/block/nvme1n1", f"{directory}/nvme/nvme0/nvme1n1")
    host.create_node("dev/nvme1n1", 60, 1, stat.S_IFBLK)
    host.create_node("dev/disk/alias", 60, 1, stat.S_IFBLK)
    assert host.get_refusal() is None
    return directory


def run_shell(line):
    subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ip route add 198.51.100.0/24 via inet6 fe80::1 dev eth1", "the route to 198.51.100.0/24"),
        ("ip route add 2001:db8::/32 via fe80::1 dev eth1 table 7", "the route to 2001:db8::/32"),
        ("ip route add 198.51.100.0/24 nexthop dev peer1 nexthop dev eth1", "the route to 198.51.100.0/24"),
        ("ip address add 169.254.0.2/16 scope link dev eth1", "the address 169.254.0.2"),
    ],
)
def test_an_uplink_without_a_global_address_is_refused(host, nic, command, expected):
    run_shell(command)
    assert f"eth1 carries {expected}" in host.get_refusal()


def test_a_nic_under_a_macvlan_of_another_namespace_is_refused(host, nic):
    container = host.start_process("unshare", "--net", "sleep", "60")
    until(lambda: Path(f"/proc/{container.pid}/comm").read_text() == "sleep\n")
    index = socket.if_nametoindex("eth1")  # a VXLAN interface reports its own ifindex as that of its lower interface
    run_shell(f"ip link add vx0 index {index} netns {container.pid} type vxlan id 5 dstport 4789")
    run_shell(f"ip link add mv0 link peer1 netns {container.pid} type macvlan")
    assert host.get_refusal() is None
    run_shell(f"ip link add mv1 link eth1 netns {container.pid} type macvlan")
    assert f"eth1 carries mv1 of another network namespace (/proc/{container.pid}/ns/net)" in host.get_refusal()


def test_a_packet_socket_refuses_the_whole_nic_but_not_its_vfs(host, nic):
    script = (
        "import socket as s, time; p = s.socket(s.AF_PACKET, s.SOCK_RAW); p.bind(('eth1', 3)); print(); time.sleep(60)"
    )
    process = host.start_process(sys.executable, "-uSc", script, stdout=subprocess.PIPE)
    process.stdout.readline()
    assert f"eth1 has a packet socket of process {process.pid}" in host.get_refusal()
    assert host.get_refusal(vfs=2) is None


def test_a_nic_is_refused_without_ip(host, nic, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(Fault, match=f"Cannot tell whether the host uses {CARD}. Cannot run ip.*Install iproute2"):
        host.get_refusal()


def test_a_nic_is_refused_if_ip_sees_another_namespace_than_sysfs(host, nic):
    host.sysfs.write_file(f"{nic}/net/eth1/ifindex", 4000)
    with pytest.raises(Fault, match="Run in the host's network namespace"):
        host.get_refusal()


@pytest.mark.parametrize(
    ("subdirectory", "node"),
    [("infiniband_mad/umad1", "infiniband/umad1"), ("drm/renderD128", "dri/renderD128"), ("misc/npu0", "npu0")],
)
def test_an_open_node_is_found_by_its_device_number(host, subdirectory, node):
    directory = host.sysfs.add_function(CARD, "15b3:1021", "120000", 7, "driver")
    host.sysfs.write_file(f"{directory}/{subdirectory}/dev", "60:5")
    host.sysfs.add_link("dev/char/60:5", f"{directory}/{subdirectory}")
    host.hold_node(60, 6)
    host.hold_node(60, 5, "udevd")
    assert host.get_refusal() is None
    host.hold_node(60, 5, "pseudev")
    assert f"/dev/{node} is open in process" in host.get_refusal() and "(pseudev)" in host.get_refusal()


def test_an_nvidia_gpu_for_vgpus_may_be_open_in_the_vendors_daemons_only(host):
    host.sysfs.add_function(CARD, "10de:2235", "030200", 7, "nvidia")
    host.hold_node(195, 247, "nvidia-persistenced")
    assert "/dev/nvidia247 is open in" in host.get_refusal()
    assert host.get_refusal(mdev_types="nvidia-1") is None
    host.hold_node(195, 247, "train")
    assert "(train)" in host.get_refusal(mdev_types="nvidia-1")


def test_a_guest_in_a_container_is_found_by_the_number_of_its_vfio_group(host):
    host.sysfs.add_function(CARD, "10de:2330", "030200", 7, "vfio-pci")
    host.sysfs.write_file("class/vfio/7/dev", "60:7")
    assert Usage(host, Config()).guests.running([CARD]) is None
    host.hold_node(60, 7, "qemu")
    assert Usage(host, Config()).guests.running([CARD]).endswith("(qemu)")


@pytest.mark.parametrize(
    ("attribute", "path", "expected"),
    [
        ("kernel/config/nvmet/subsystems/a/namespaces/1/device_path", "/dev/disk/alias", "is exported by nvmet"),
        ("kernel/config/nvmet/subsystems/a/passthru/device_path", "/dev/nvme0", "is exported by nvmet"),
        ("kernel/config/target/core/fileio_0/a/udev_path", "/dev/disk/alias", "is exported by the SCSI target"),
        ("class/block/loop0/loop/backing_file", "/dev/nvme1n1", "backs a loop device"),
    ],
)
def test_a_drive_that_the_kernel_uses_without_claiming_it_is_refused(host, drive, attribute, path, expected):
    host.sysfs.write_file(attribute, path)
    assert expected in host.get_refusal()


def test_a_drive_that_a_stopped_domain_names_by_any_path_is_refused(host, drive):
    disk = "<disk><source dev='/dev/disk/alias'/></disk>"
    host.files.write_file("etc/libvirt/qemu/a.xml", f"<domain><name>a</name><devices>{disk}</devices></domain>")
    assert "/dev/nvme1n1 is a disk of domain a" in host.get_refusal()


def test_a_disk_image_on_root_squashed_nfs_refuses_no_drive(host, drive, monkeypatch):
    def get_device_number(path):
        if "private" in path:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return Host.get_device_number(host, path)

    monkeypatch.setattr(host, "get_device_number", get_device_number)
    domain = "<domain><name>a</name><devices><disk><source {}/></disk></devices></domain>"
    host.files.write_file("etc/libvirt/qemu/a.xml", domain.format("file='/mnt/private/a.qcow2'"))
    assert host.get_refusal() is None
    host.files.write_file("etc/libvirt/qemu/a.xml", domain.format("dev='/dev/private/a'"))
    with pytest.raises(Fault, match="Cannot read /dev/private/a"):
        host.get_refusal()


def test_a_drive_is_refused_if_its_node_or_configfs_is_missing(host, drive):
    (host.root / "dev/nvme1n1").unlink()
    host.sysfs.write_file("module/nvmet/refcnt", 1)
    with pytest.raises(Fault, match=r"Mount configfs.*Cannot open /dev/nvme1n1.*the host's /dev"):
        host.get_refusal()


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        ("var/lib/docker/volumes/nova_libvirt_qemu/_data/a.xml", f"<devices>{HOSTDEV}</devices>", "domain a"),
        ("etc/libvirt/qemu/a.xml", "<commandline><arg value='vfio-pci,host=41:00.0'/></commandline>", "domain a"),
        (
            "etc/libvirt/qemu/networks/a.xml",
            "<forward><address type='pci' domain='0' bus='0x41' slot='0' function='0'/></forward>",
            "the libvirt network a",
        ),
    ],
)
def test_libvirts_other_ways_of_holding_a_device_are_found(host, path, content, expected):
    tag = "network" if "network" in path else "domain"
    host.files.write_file(path, f"<{tag}><name>a</name>{content}</{tag}>")
    assert Usage(host, Config()).guests.holder((CARD,)) == expected


def test_novas_configuration_is_found_under_kolla_and_from_the_running_service(host):
    host.sysfs.add_function(CARD, "10de:2330", "030200", 7)
    host.files.write_file("etc/kolla/nova-compute/nova.conf", NOVA_CLAIM)
    assert "in /etc/kolla/nova-compute/nova.conf" in host.get_refusal()
    (host.root / "etc/kolla/nova-compute/nova.conf").rename(host.root / "compute.ini")
    assert host.get_refusal() is None
    (program := host.root / "nova-compute").symlink_to(shutil.which("sh"))
    host.start_process(program, "-c", "read line", "--config-file", host.root / "compute.ini", stdin=subprocess.PIPE)
    until(host.get_refusal)  # /proc shows the arguments only when exec has completed
    assert "compute.ini" in host.get_refusal()


@pytest.mark.parametrize(("path", "subject"), [("etc/libvirt/qemu", "libvirt's domains"), ("etc/nova", "Nova claims")])
def test_a_directory_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, path, subject):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).symlink_to(tmp_path / path)  # a loop fails for root too
    usage = Usage(Host(tmp_path), Config())
    with pytest.raises(Fault, match=f"{subject}.*Cannot read .*{path}"):
        _ = usage.guests.defined, usage.nova


def test_a_configured_path_that_does_not_exist_is_not_taken_for_empty(tmp_path):
    with pytest.raises(Fault, match="`nova_config` names /etc/nvoa, which cannot be found"):
        _ = Usage(Host(tmp_path), Config(nova_config="/etc/nvoa")).nova


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("unshare --pid --fork --mount-proc", "A private PID namespace hides"),
        ("unshare --map-root-user", "A private user namespace hides"),
        ("setpriv --bounding-set=-sys_ptrace", "Run as root, with CAP_SYS_PTRACE"),
    ],
)
def test_hidden_processes_are_an_error_and_not_an_empty_list(host, prefix, expected):
    script = "from splice.agent.open_files import scan_open_files; scan_open_files()"
    result = subprocess.run(
        [*prefix.split(), sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert expected in result.stderr


@pytest.mark.parametrize("driver", ["nvidia", "vfio-pci", None])
def test_a_selected_card_is_refused_while_processes_are_hidden_but_the_fake_device_is_not(tmp_path, driver):
    class Container(Host):
        def opened(self):
            raise PermissionError(1, "The processes are hidden")

    machine = Container(tmp_path)
    machine.sysfs.add_function(CARD, "10de:2330", "030200", 7, driver)
    with pytest.raises(Fault, match=f"Cannot tell whether the host uses {CARD}. The processes are hidden."):
        machine.get_refusal()
    (fake,) = create_drivers(machine, {"driver": "fake"}).values()
    assert fake.usage.guests.holder(("0000:0c:00.1",)) is None


def test_a_process_whose_main_thread_has_exited_still_holds_its_nodes(host):
    directory = host.sysfs.add_function(CARD, "1002:74a1", "120000", 7, "amdgpu")
    host.sysfs.write_file(f"{directory}/drm/renderD128/dev", "60:5")
    host.create_node("node", 60, 5)
    script = (
        "import ctypes, os, sys, threading; os.open(sys.argv[1], os.O_PATH);"
        "threading.Timer(60, print).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    process = host.start_process(sys.executable, "-Sc", script, host.root / "node")
    until(lambda: "zombie" in Path(f"/proc/{process.pid}/status").read_text())
    assert f"/dev/dri/renderD128 is open in process {process.pid}" in host.get_refusal()


@pytest.mark.parametrize("has_exited", [True, False])
@pytest.mark.parametrize("scan", ["opened", "list_foreign_interfaces"])
def test_eacces_fails_a_scan_only_if_the_process_still_exists(host, monkeypatch, scan, has_exited):
    """Linux returns EACCES if the process is reaped between the lookup of a link in /proc and its resolution."""
    process = host.start_process("sleep", "60")

    def deny_access(*_, **__):
        monkeypatch.undo()
        if has_exited:
            process.kill()
            process.wait()
        raise PermissionError(errno.EACCES, "Permission denied")

    expected = f"process {process.pid} are hidden from root" if scan == "opened" else "Permission denied"
    module = open_files if scan == "opened" else namespaces
    monkeypatch.setattr(module, "list_process_ids", lambda: [str(process.pid)])
    if scan == "opened":
        monkeypatch.setattr(os, "listdir", deny_access)
    else:
        open_path = Path.open
        is_denied = Path(f"/proc/{process.pid}/ns/net").__eq__
        monkeypatch.setattr(
            Path,
            "open",
            lambda path, *args, **kwargs: (deny_access if is_denied(path) else open_path)(path, *args, **kwargs),
        )
    with contextlib.nullcontext() if has_exited else pytest.raises(PermissionError, match=expected):
        getattr(host, scan)()


def test_a_health_monitor_on_an_nvme_controller_is_no_use_of_the_drive(host, drive):
    host.hold_node(60, 0, "smartd")
    assert host.get_refusal() is None
    host.hold_node(60, 0, "fio")
    assert "/dev/nvme0 is open in" in host.get_refusal()


@pytest.mark.parametrize(("vf_count", "expected"), [(0, {CARD}), (2, set())])
def test_a_diagnostic_tool_does_not_make_a_nic_with_vfs_an_uplink(host, nic, vf_count, expected):
    host.sysfs.write_file(f"{nic}/infiniband_mad/umad0/dev", "60:5")
    host.hold_node(60, 5, "perfquery")
    driver = create_drivers(host, {"address": CARD, "vfs": vf_count})[CARD]
    assert "(perfquery)" in driver.refusal()
    assert driver.note.uplinks == expected
    run_shell("ip address add 198.51.100.2/24 dev eth1")
    driver = create_drivers(host, {"address": CARD, "vfs": vf_count})[CARD]
    assert "carries the address" in driver.refusal()
    assert driver.note.uplinks == {CARD}


@pytest.mark.parametrize("driver", [None, "ixgbe"])
def test_a_userspace_driver_that_has_a_bar_open_is_a_user(host, driver):
    directory = host.sysfs.add_function(CARD, "8086:10fb", "020000", 7, driver, resource="", resource0="")
    for name, is_refused in (("resource", False), ("resource0", True)):
        with (host.sysfs.root / directory / name).open() as file:
            process = host.start_process("sleep", "60", stdin=file)
        assert (f"is open in process {process.pid}" in str(host.get_refusal())) == is_refused


def test_an_xdp_program_refuses_the_whole_nic_but_not_its_vfs(host, nic, monkeypatch):
    def run_with_xdp(*command):
        output = Host.run(host, *command)
        xdp = b'"xdp":{"mode":1,"prog":{"id":7},"attached":[{"mode":1,"prog":{"id":7}}]},'  # as iproute2 prints it
        return output.replace(b'"ifname":"eth1",', b'"ifname":"eth1",' + xdp)

    monkeypatch.setattr(host, "run", run_with_xdp)
    assert "eth1 has an XDP program" in host.get_refusal()
    assert host.get_refusal(vfs=2) is None


@pytest.mark.parametrize(("interface", "is_refused"), [("eth1", True), ("eth10", False)])
def test_a_pppoe_session_refuses_its_nic(host, nic, monkeypatch, interface, is_refused):
    table = f"Id       Address              Device\n00000100 02:00:00:00:00:01 {interface:>8}\n".encode()
    monkeypatch.setattr(
        host, "document", lambda path: table if path == "/proc/net/pppoe" else Host.document(host, path)
    )
    assert ("eth1 carries a PPPoE session" in str(host.get_refusal())) == is_refused


def test_an_nvswitch_is_refused_while_fabric_manager_has_it_open(host):
    host.sysfs.add_function(CARD, "10de:22a3", "068000", 7, "nvidia-nvswitch")
    host.create_node("dev/nvidia-nvswitch0", 60, 9)
    assert host.get_refusal() is None
    host.hold_node(60, 9, "nv-fabricmanager")
    assert "/dev/nvidia-nvswitch0 is open in" in host.get_refusal()


def test_the_domains_of_a_libvirt_in_a_container_are_found(host):
    (program := host.root / "libvirtd").symlink_to(shutil.which("sh"))
    host.files.write_file("volume/libvirt/qemu/a.xml", f"<domain><name>a</name><devices>{HOSTDEV}</devices></domain>")
    assert Usage(host, Config()).guests.holder((CARD,)) is None
    script = f"mount --bind {host.root}/volume /run && exec {program} -c 'read line'"
    process = host.start_process("unshare", "--mount", "sh", "-c", script, stdin=subprocess.PIPE)
    until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "libvirtd\n")
    assert Usage(host, Config()).guests.holder((CARD,)) == "domain a"


def test_discover_takes_novas_paths_from_the_agents_configuration(host, monkeypatch):
    host.sysfs.add_function(CARD, "10de:2330", "030200", 7, config="\1" * 64)
    host.files.write_file("srv/compute.conf", NOVA_CLAIM)
    host.files.write_file("agent.toml", 'nova_config = "/srv/compute.conf"')
    monkeypatch.setattr("splice.agent.machine.Linux", lambda _: host)
    assert "[[device]]" in CliRunner().invoke(app, ["discover"]).stdout
    output = CliRunner().invoke(app, ["discover", "--config", str(host.root / "agent.toml")]).stdout
    assert f"Nova claims {CARD} by `device_spec` in /srv/compute.conf" in output and "[[device]]" not in output
