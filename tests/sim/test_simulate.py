import pytest

from splice.model.errors import Invalid
from splice.sim.fleet import Fleet
from tests.harness import until


def test_presets_offer_what_they_promise(server, tmp_path):
    def fleet(preset):
        return Fleet(server.url, server.token, tmp_path, preset)

    with fleet("gpu"), fleet("fake"), fleet("nvme") as drives:
        expected = [{"FPGA": 16}, {"PGPU": 8, "CUSTOM_NIC": 2}, {"CUSTOM_SSD": 4}]
        until(lambda: [server.admin.host(f"{name}-1").free for name in ("fake", "gpu", "nvme")] == expected)
        assert [d.numa_node for d in server.admin.devices("gpu-1") if d.kind == "gpu"] == [0] * 4 + [1] * 4
        assert "CUSTOM_NVIDIA_2330" in server.admin.device("gpu-1_0000:13:00.0").traits
        names = [
            each["name"] for each in server.http("GET", "/placement/resource_providers").body["resource_providers"]
        ]
        assert "fake-1_FakeDevice" in names
        assert "is mounted on /" in server.admin.device("nvme-1_0000:01:00.0").detail
        assert drives["nvme-1"].read("0000:01:00.0") == "the operating system"


def test_the_same_hosts_come_back_after_kill_9(server):
    server.admin.create_profile("one", [{"resources:PGPU": 1}])
    with server.simulate("gpu", "--host", "a", "--host", "b") as simulator:
        until(lambda: server.all_free(2))
        before, request = [host.uuid for host in server.admin.hosts()], server.admin.create_request("one")
        simulator.kill()
        server.admin.delete_request(request.uuid)
        simulator.start()
        until(lambda: server.all_free(2))
        assert [host.uuid for host in server.admin.hosts()] == before
        until(lambda: simulator.log.read_text().count("Ctrl-C"))
        assert simulator.stop() == 0


@pytest.mark.parametrize(
    ("content", "hosts", "message"),
    [
        (None, 1, "neither a preset nor a file"),
        ('device = [{id = "10de:*"}]', ["../up"], "not a host name"),
        ('card = [{address = "41:00.0", id = "10de:2330"}]', 1, "Nothing is selected"),
        ('card = [{address = "41:00.0", id = "10de:2330", kind = "tpu"}]', 1, "Use one of: .*gpu"),
        ('card = [{address = "41:00.0", id = "10de:2330"}, {address = "41:00.0", id = "10de:2330"}]', 1, "Two cards"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, hosts, message):
    if content:
        (tmp_path / "host.toml").write_text(content)
    with pytest.raises(Invalid, match=message):
        Fleet("http://127.0.0.1:1", None, tmp_path, tmp_path / "host.toml", hosts)
