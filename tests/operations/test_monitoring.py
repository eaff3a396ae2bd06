import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from splice.model.errors import NoFit
from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.operations.wire import fetch, scrape
from tests.preloaded import PreloadedServer

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_every_worker_gives_the_same_metrics_and_they_agree_with_the_api(tmp_path):
    with (
        Server(tmp_path, "--workers", 2) as server,
        Fleet(server.url, server.token, tmp_path, "gpu", 2) as fleet,
    ):
        admin = server.admin
        until(lambda: server.all_free(2) and server.log.read_text().count("is ready") == 2)
        admin.create_profile("one", [{"resources:PGPU": 1}])
        admin.create_profile("nine", [{"resources:PGPU": 9}])
        cleaned = scrape(server).get(("splice_cleaning_seconds_count", "PGPU"), 0)
        made = [server.http("POST", "/v1/requests", {"profile": "one", "host": "gpu-1"}).body for _ in range(6)]
        with pytest.raises(NoFit):
            admin.create_request("nine")
        broken, stuck, _ = (each["bindings"][0]["handle"]["address"] for each in made[:3])
        fleet["gpu-1"].set(broken, reset_fails=True)
        fleet["gpu-1"].hold(stuck)
        for each in made[:3]:
            server.http("DELETE", f"/v1/requests/{each['uuid']}")
        until(lambda: admin.device(f"gpu-1_{broken}").state == "quarantined" and admin.host("gpu-1").free["PGPU"] == 3)
        fleet["gpu-2"].stop()
        admin.reset_host("gpu-2")
        for number in range(20):
            server.http("GET", f"/v1/hosts/none-{number}")
            server.http("GET", f"/v1/nowhere-{number}")
        until(lambda: scrape(server)["splice_cleaning_seconds_count", "PGPU"] == cleaned + 2)

        devices = Counter((device.kind, device.state) for device in admin.devices())
        for found in (scrape(server) for _ in range(8)):
            units = {key[2]: n for key, n in found.items() if key[:2] == ("splice_units", "PGPU")}
            assert units == {"free": 3, "held": 3, "cleaning": 1, "quarantined": 1, "withheld": 8}
            assert {key[1:]: n for key, n in found.items() if key[0] == "splice_devices" and n} == devices
            assert (found["splice_hosts", "up"], found["splice_hosts", "silent"]) == (1, 1)
            assert found[("splice_bind_seconds_count",)] == 6
            assert found["splice_http_request_seconds_count", "POST", "/v1/requests"] == 7
            assert found["splice_http_responses_total", "404"] == 40
            assert found["splice_longest_wait_seconds", "cleaning"] > found["splice_longest_wait_seconds", "preparing"]
            assert not [key for key in found if "none-" in str(key) or "nowhere" in str(key)]
        alerted = set(re.findall(r"splice_\w+", (DEPLOY / "alerts.yml").read_text()))
        assert alerted <= {key[0] for key in found}


def test_time_to_bind_includes_the_wait_for_the_host_and_failures_are_counted(server, gpus):
    host = gpus["gpu-1"]
    host.configure(keep_ready=False)
    until(lambda: server.all_free(2))
    host.set(bind_seconds=0.15)
    assert server.admin.wait(server.admin.create_request("one", "gpu-1")).state == "bound"
    host.set(bind_fails=True, bind_seconds=0)
    assert server.admin.wait(server.admin.create_request("one", "gpu-1")).state == "failed"
    found = scrape(server)
    assert (found["splice_bind_seconds_bucket", "0.1"], found["splice_bind_seconds_bucket", "+Inf"]) == (0, 1)
    assert found[("splice_bind_failures_total",)] == 1


def test_a_monitor_reads_the_metrics_and_nothing_else_and_a_member_cannot(server):
    monitor, member = (server.admin.create_token(role, [role]).secret for role in ("monitor", "member"))
    asked = [{}, *({"Authorization": f"Bearer {token}"} for token in ("wrong", member, monitor))]
    assert [fetch(server, "/metrics", headers=headers).status for headers in asked] == [401, 401, 403, 200]
    assert [fetch(server, path, token=monitor).status for path in ("/v1/hosts", "/v1/history", "/")] == [403] * 3


@pytest.mark.parametrize("form", ["json", "text"])
def test_a_log_line_has_the_id_that_the_caller_was_given_and_users_text_stays_in_it(tmp_path, form):
    nova = "req-11111111-2222-4333-8444-555555555555"
    with PreloadedServer(tmp_path, config=f'log_format = "{form}"') as server:
        reply = server.http("DELETE", "/v1/profiles/a%0AINFO%1B%22b", headers={"X-OpenStack-Request-Id": nova})
        server.http("GET", "/v1/profiles")
        server.http("DELETE", "/v1/profiles/anonymous", token="wrong")
        server.http("DELETE", f"/v1/tokens/{server.token}")
        own, lines = reply.headers["x-openstack-request-id"], server.log.read_text().splitlines()
    [line] = [line for line in lines if "/v1/profiles" in line]
    assert server.token not in str(lines) and "\x1b" not in line
    if form == "json":
        assert all(json.loads(each)["level"] for each in lines)
        wanted = {"request_id": own, "global_request_id": nova, "status": 404, "user": "admin", "error": "not_found"}
        assert json.loads(line).items() >= (wanted | {"message": 'DELETE /v1/profiles/a\nINFO\x1b"b'}).items()
    else:
        assert all(re.match(r"\d{4}-\S+Z [A-Z]+ ", each) for each in lines)
        assert f" request_id={own} status=404 " in line and f" global_request_id={nova} " in line


@pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_metrics_and_the_example_alerts_fire_when_they_should(server, gpus, tmp_path):
    shutil.copytree(DEPLOY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "splice-token").write_text(server.token)
    server.admin.create_request("one")
    for command in (
        ["check", "metrics"],
        ["check", "config", tmp_path / "prometheus.yml"],
        ["test", "rules", Path(__file__).with_name("alerts.yml")],
    ):
        result = subprocess.run(["promtool", *command], input=fetch(server, "/metrics").data, capture_output=True)
        assert result.returncode == 0, result.stdout + result.stderr
