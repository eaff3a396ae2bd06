import csv
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from splice.client import Client
from splice.model.errors import Forbidden, Invalid, NoFit, NotFound
from splice.model.sheet import as_csv
from tests.harness import until
from tests.operations.wire import fetch


def member(server, project, role="member"):
    return Client(server.url, server.admin.create_token(f"{project}-{role}", [role], project).secret)


def device_of(request):
    return f"{request.host}_{request.bindings[0].handle.address}"


def test_a_device_remembers_its_holders_and_its_troubles_after_a_crash_and_after_its_host(server, gpus):
    admin, ann = server.admin, member(server, "ann")
    first = ann.create_request("one", "gpu-1")
    name, host = device_of(first), gpus["gpu-1"]
    host.set(first.bindings[0].handle, reset_fails=True)
    ann.delete_request(first.uuid)
    until(lambda: admin.device(name).state == "quarantined")
    host.set(first.bindings[0].handle, reset_fails=False)
    admin.clean_device(name)
    until(lambda: server.all_free(2))
    between = datetime.now(UTC)
    admin.disable_device(name)
    admin.enable_device(name)
    second = admin.create_request("eight", "gpu-1")
    with pytest.raises(NoFit):
        ann.create_request("one", "gpu-1")
    server.kill()
    server.start()

    spans = list(server.admin.history(device=name.upper().replace("GPU", "gpu")))
    assert [(span.what, span.project, span.consumer) for span in spans[:7]] == [
        ("held", "admin", second.uuid),
        ("enabled", None, None),
        ("disabled", None, None),
        ("cleaning", None, None),
        ("quarantined", None, None),
        ("cleaning", None, None),
        ("held", "ann", first.uuid),
    ]
    assert (spans[0].until, spans[-1].what, spans[6].user) == (None, "added", "ann-member")
    assert "Resetting" in spans[4].detail
    assert abs(spans[6].until - spans[5].since) < timedelta(seconds=1)

    def holders(**times):
        return [span.project for span in server.admin.history(device=name, **times) if span.what == "held"]

    moment = spans[6].since + (spans[6].until - spans[6].since) / 2
    elsewhere = moment.astimezone(timezone(timedelta(hours=9)))
    assert holders(since=elsewhere, until=moment.replace(tzinfo=None)) == ["ann"]
    assert (holders(since=between), holders(until=between)) == (["admin"], ["ann"])
    assert holders(until=spans[0].since.date()) == ["admin", "ann"]
    for form in ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y%m%dT%H"):  # as the table prints it, and less exactly
        assert "ann" in holders(since=spans[6].since.strftime(form), until=spans[6].since.strftime(form))
    assert holders(since="9999-01-01") == [] and holders(host="gpu-1") == ["admin", "ann"]
    for wrong, words in (
        ({"host": "gpu-2"}, "not on the host"),
        ({"since": "2030-01-02", "until": "2030-01-01"}, "Swap"),
    ):
        with pytest.raises(Invalid, match=words):
            holders(**wrong)
    server.admin.drain_host("gpu-2")
    server.admin.resume_host("gpu-2")
    assert [span.what for span in server.admin.history("gpu-2")][:2] == ["resumed", "drained"]

    host.stop()
    server.admin.retire_host("gpu-1", force=True)
    gone = json.loads(server.cli("history", "--device", name, "--json").stdout)
    assert [span["project"] for span in gone if span["what"] == "held" and span["until"]] == ["admin", "ann"]
    assert "removed" in [span["what"] for span in gone]
    with pytest.raises(NotFound, match="no host gpu-9"):
        list(server.admin.history(host="gpu-9"))
    with pytest.raises(Invalid, match="since: 'monday' is not a day"):
        list(server.admin.history(since="monday"))


def test_each_project_sees_its_own_past_in_pages_and_a_manager_sees_no_other_names(server, gpus):
    ann, bob, manager = member(server, "ann"), member(server, "bob"), member(server, "ann", "manager")
    ann.delete_request(ann.create_request("eight", "gpu-1").uuid)
    kept = [ann.create_request("one", "gpu-2"), bob.create_request("one", "gpu-2"), bob.create_request("one", "gpu-2")]
    until(lambda: server.admin.host("gpu-1").free["PGPU"] == 8)

    assert [(span.project, span.until is None) for span in ann.history()] == [("ann", True)] + [("ann", False)] * 8
    assert [use.project for use in bob.usage(since="2020-01-01").uses] == ["bob"]
    assert "project bbo" in server.admin.usage("bbo").warnings[0] and not server.admin.usage("bob").warnings
    with pytest.raises(Invalid, match="'yesterday' is not a day"):
        bob.usage(since="yesterday")
    seen = list(manager.history())
    assert len(seen) == len(list(server.admin.history())) > 19
    assert "bob" not in repr(seen) and kept[1].uuid not in repr(seen) and kept[0].uuid in repr(seen)
    for client in (ann, manager):
        with pytest.raises(Forbidden):
            list(client.history(project="bob"))
        with pytest.raises(Forbidden):
            client.usage("bob")

    paged, marker = [], ""
    while marker is not None:
        page = server.http("GET", f"/v1/history?limit=2&marker={marker}").body
        paged, marker = paged + page["items"], page["next"]
    assert paged == server.http("GET", "/v1/history").body["items"]

    spans = [span for span in ann.history() if span.until]
    hours = sum((span.until - span.since).total_seconds() for span in spans) / 3600
    ann.delete_request(kept[0].uuid)
    hours += next((s.until - s.since).total_seconds() for s in ann.history() if s.consumer == kept[0].uuid) / 3600
    assert ann.usage(since="2020-01-01").uses[0].hours == pytest.approx(hours, abs=2e-6)


def test_usage_as_csv_keeps_a_project_name_as_text(server, gpus):
    name, body = "=1+1", {"device_profile_name": "one"}
    arq = server.http("POST", "/accelerator/v2/accelerator_requests", body).body["arqs"][0]["uuid"]
    gpu = next(device for device in server.admin.devices("gpu-1") if device.kind == "gpu")
    fields = {"hostname": "gpu-1", "device_rp_uuid": gpu.providers[0], "instance_uuid": arq, "project_id": name}
    patch = {arq: [{"op": "add", "path": f"/{key}", "value": value} for key, value in fields.items()]}
    assert server.http("PATCH", "/accelerator/v2/accelerator_requests", patch).status == 202

    reply = fetch(server, "/v1/usage.csv?since=2020-01-01")
    assert "attachment" in reply.headers["Content-Disposition"]
    for text in (reply.data.decode(), server.cli("usage", "--csv", "--since", "2020-01-01").stdout):
        [row] = csv.DictReader(io.StringIO(text))
        assert (row["project"], row["resource_class"], row["since"]) == ("'=1+1", "PGPU", "2020-01-01")
        assert float(row["hours"]) >= 0


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@A1", " =1", "\uff1d1", "007", "1e5", "3-4", "12:30", "MARCH1", "true", "'a"]
)
def test_what_a_spreadsheet_would_not_show_as_typed_is_marked_as_text(text):
    assert next(csv.reader(io.StringIO(as_csv([[text]]).decode("utf-8-sig")))) == [f"'{text}"]


def test_other_text_is_left_alone_and_no_separator_starts_a_formula():
    plain = ["vision", "gpu-1_0000:13:00.0", "3fa85f64571745629fc2c963f66afa6e", 'a,"b"\nc', "team-7", "may", ""]
    assert list(csv.reader(io.StringIO(as_csv([plain]).decode(), newline=""))) == [plain]
    assert as_csv([["a;=1", "é", -1.5]]) == "a;'=1,é,-1.5\r\n".encode("utf-8-sig")
