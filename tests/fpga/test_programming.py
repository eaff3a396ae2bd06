import hashlib
import io
import os
from uuid import uuid4

import pytest

from splice.client import Client
from splice.model.errors import Conflict, Forbidden, Invalid, NoFit
from splice.sim import fpga
from tests.fpga.place import ALVEO, ARRIA, FIRST, OLD, SECOND
from tests.harness import until

FPGA = {"resources:FPGA": 1}
AES, ARRIA_GZIP = FPGA | {"accel:bitstream_id": "aes-d5005"}, FPGA | {"accel:bitstream_id": "gzip-arria10"}


def test_a_bind_programs_the_region_once_and_later_binds_find_it_loaded(fpgas):
    other, first = fpgas.request(FPGA | {"accel:bitstream_id": "gzip-d5005"}), fpgas.request(AES)
    assert (card := fpgas.card_of(first)) == SECOND and first.bindings[0].handle.address != card  # the guest has a VF
    assert fpgas.region(card).sha256 == fpgas.admin.bitstream("aes-d5005").sha256
    fpgas.release(other, first)
    fpgas.host.stop()
    again = fpgas.admin.create_request(fpgas.profile(AES))
    assert (again.state, fpgas.card_of(again)) == ("bound", SECOND)
    fpgas.host.start()
    assert (fpgas.region(SECOND).programmings, fpgas.device(SECOND).bitstream) == (1, "aes-d5005")


def test_a_blank_region_is_taken_before_one_that_holds_another_bitstream(fpgas):
    fpgas.admin.program(fpgas.device(FIRST).name, "gzip-d5005")
    assert fpgas.card_of(fpgas.request(AES)) == SECOND


def test_a_function_id_or_name_finds_the_bitstream_for_each_kind_of_region(fpgas):
    dashed = "{}-{}".format((plain := fpgas.admin.bitstream("gzip-u250").function_id.upper())[:8], plain[8:])
    requests = [fpgas.request(FPGA | {"accel:function_id": dashed}) for _ in range(4)]
    loaded = [fpgas.device(address).bitstream for address in (FIRST, SECOND, OLD, ALVEO)]
    assert loaded == ["gzip-d5005", "gzip-d5005", "gzip-arria10", "gzip-u250"]
    fpgas.release(*requests)
    fpgas.upload("mine", ARRIA, function_id="3AFB")
    assert fpgas.card_of(fpgas.request(FPGA | {"accel:function_id": "3afb"})) == OLD
    assert fpgas.device(fpgas.card_of(fpgas.request(FPGA | {"accel:function_name": "aes"}))).bitstream == "aes-d5005"


def test_what_an_alveo_guest_may_have_changed_is_not_trusted(fpgas):
    group = FPGA | {"accel:bitstream_id": "gzip-u250"}
    request = fpgas.request(group)
    assert request.bindings[0].handle.address == "0000:af:00.1" and fpgas.host.function(ALVEO).driver == "xclmgmt"
    fpgas.host.write("0000:af:00.1", "secret")
    fpgas.release(request)
    assert (fpgas.device(ALVEO).bitstream, fpgas.host.read("0000:af:00.1")) == (None, "")
    fpgas.request(group)
    assert fpgas.region(ALVEO).programmings == 2


@pytest.mark.parametrize(
    ("vfs", "settings", "cause"),
    [
        (0, "", "could leave logic of its own"),
        (3, 'vfs = 3\nnic_class = "CUSTOM_NIC"', "need Intel's OFS driver"),
        (3, 'vfs = 3\nnic_class = "CUSTOM_NIC"\ndriver = "pci"', "is for the dfl driver"),
    ],
)
def test_a_card_that_cannot_be_used_as_selected_is_not_offered(site, tmp_path, vfs, settings, cause):
    card = f'[[card]]\naddress = "{FIRST}"\nid = "8086:0b2b"\nkind = "dfl"\nmax_vfs = {vfs}\n'
    (spec := tmp_path / "card.toml").write_text(f'{card}[[device]]\nid = "8086:*"\n{settings}')
    site.start(spec, settled=False)
    until(lambda: cause in str(site.device(FIRST).detail))
    assert not site.device(FIRST).total


def test_an_xclbin_fits_by_its_interface_and_not_by_the_name_of_its_platform(fpgas):
    assert fpgas.admin.upload_bitstream("other", io.BytesIO(fpga.xclbin(ARRIA[::-1], "gzip"))).fits == 0
    assert fpgas.admin.create_function("gzip", bitstreams=["gzip-u250", "other"]).devices == 1


def test_a_bitstream_is_never_offered_or_bound_to_a_region_that_it_does_not_fit(fpgas):
    assert fpgas.card_of(fpgas.request(ARRIA_GZIP)) == OLD
    with pytest.raises(NoFit, match="Only 1 of the 4 regions can take bitstream gzip-arria10"):
        fpgas.request(ARRIA_GZIP)
    for group, cause in ((ARRIA_GZIP, f"built for interface {ARRIA}"), (FPGA | {"accel:bitstream_id": "x"}, "upload")):
        reply = fpgas.bind(fpgas.profile(group), fpgas.provider(FIRST), str(uuid4()))
        assert reply.status == 409 and cause in reply.body["error_message"]
    assert (fpgas.device(FIRST).state, fpgas.region(FIRST).programmings) == ("free", 0)
    unknown = fpgas.admin.create_profile("unknown", [FPGA | {"accel:bitstream_id": "x"}])
    assert "There is no bitstream x" in unknown.warnings[0]
    with pytest.raises(NoFit, match="bitstream x"):
        fpgas.admin.create_request("unknown")


@pytest.mark.parametrize("trouble", ["error", "hang", "silence"])
def test_failed_programming_fails_the_bind_and_frees_the_region(fpgas, trouble):
    if trouble == "error":
        fpgas.host.set(OLD, program_fails=True)
    else:
        fpgas.host.configure(program_timeout=0.3)
        fpgas.host.set(OLD, program_seconds=3600) if trouble == "hang" else fpgas.host.stop()
    request = fpgas.request(ARRIA_GZIP, state="failed")
    assert ("reconfiguration error" if trouble == "error" else "did not finish") in request.detail
    assert not fpgas.allocations(request.uuid)
    if trouble == "silence":
        fpgas.host.start()
    until(lambda: fpgas.device(OLD).state == "free")
    assert fpgas.device(OLD).bitstream is None


def test_an_agent_that_is_killed_while_it_programs_finishes_when_it_is_back(fpgas):
    fpgas.host.set(OLD, program_seconds=200)
    request = fpgas.admin.create_request(fpgas.profile(ARRIA_GZIP))
    until(lambda: not fpgas.region(OLD).port_released)
    fpgas.host.stop()
    fpgas.host.set(OLD, program_seconds=0)
    fpgas.host.start()
    assert fpgas.admin.wait(request).state == "bound" and fpgas.region(OLD).programmings == 1


def test_a_reboot_brings_the_bitstream_back_without_the_server(fpgas):
    request = fpgas.request(ARRIA_GZIP)
    fpgas.host.url, url = f"{fpgas.server.url}/nowhere", fpgas.host.url
    fpgas.host.reboot(wait=False)
    until(lambda: fpgas.region(OLD).programmings == 2)
    until(lambda: (vf := fpgas.host.kernel.functions.get(request.bindings[0].handle.address)) and vf.on_vfio)
    fpgas.host.stop()
    fpgas.host.url = url
    (cached,) = (fpgas.host.folder / "bitstreams").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1] + b"!")
    fpgas.host.reboot()
    until(lambda: fpgas.region(OLD).programmings == 3)
    assert fpgas.region(OLD).sha256 == cached.name


def test_a_reboot_forgets_what_free_regions_held(fpgas):
    assert fpgas.admin.program(fpgas.device(OLD).name, "gzip-arria10").bitstream == "gzip-arria10"
    fpgas.host.reboot()
    until(lambda: fpgas.device(OLD).state == "free" and fpgas.device(OLD).bitstream is None)
    fpgas.request(ARRIA_GZIP)
    assert fpgas.region(OLD).programmings == 2


def test_the_program_call_loads_a_free_region_and_no_other(fpgas):
    for _ in range(2):
        reply = fpgas.program(FIRST, "aes-d5005")
        assert (reply.status, reply.body["bitstream_id"], fpgas.region(FIRST).programmings) == (200, "aes-d5005", 1)
    function = fpgas.admin.bitstream("aes-d5005").function_id.upper()
    request = fpgas.request(FPGA | {f"trait:CUSTOM_FPGA_FUNCTION_ID_INTEL_{function}": "required"})
    fpgas.host.set(SECOND, program_fails=True)
    for address, name, cause in (
        (FIRST, "gzip-d5005", f"{request.uuid} holds it"),
        (OLD, "gzip-d5005", "built for interface"),
        (OLD, "nothing", "there is no bitstream nothing"),
        ("0000:6b:00.0", "gzip-d5005", "cannot be programmed by its driver, qat"),
        (SECOND, "gzip-d5005", "reconfiguration error"),
    ):
        reply = fpgas.program(address, name)
        assert reply.status == 409 and cause in reply.body["error_message"]
    until(lambda: fpgas.device(SECOND).state == "free")
    assert [fpgas.region(each).programmings for each in (FIRST, SECOND, OLD)] == [1, 0, 0]
    assert fpgas.server.http("PATCH", f"/accelerator/v2/deployables/{fpgas.provider(OLD)}/program", []).status == 400


def test_a_guest_that_splice_does_not_know_is_not_reprogrammed_under(fpgas):
    fpgas.host.hold(fpgas.host.function(OLD).vfs[0].address)
    assert fpgas.program(OLD, "gzip-arria10").status == 409
    assert fpgas.region(OLD).programmings == 0


def test_the_store_checks_what_it_is_given_and_keeps_what_is_needed(fpgas):
    admin, large = fpgas.admin, fpga.gbs(ARRIA, "large", os.urandom(3 * 2**20))
    for content, options, cause in (
        (b"", {}, "not a bitstream"),
        (large[:40], {}, "metadata"),
        (fpga.gbs(ARRIA, "empty", b""), {}, "ends after its metadata"),
        (fpga.XCLBIN.ljust(500, b"\0"), {}, "does not say which interface"),
        (fpga.xclbin(ARRIA, "cut")[:-1], {}, "Copy it again"),
        (large, {"sha256": "0" * 64}, "damaged"),
    ):
        with pytest.raises(Invalid, match=cause):
            admin.upload_bitstream("large", io.BytesIO(content), **options)
    assert admin.upload_bitstream("large", io.BytesIO(large)) == admin.upload_bitstream("large", io.BytesIO(large))
    with pytest.raises(Conflict, match="other content"):
        fpgas.upload("large")
    request = fpgas.request(FPGA | {"accel:bitstream_id": "large"})
    assert fpgas.region(OLD).sha256 == hashlib.sha256(large).hexdigest()
    with pytest.raises(Conflict, match="held"):
        admin.delete_bitstream("large")
    with pytest.raises(Forbidden):
        Client(fpgas.server.url, admin.create_token(fpgas.name()).secret).bitstreams()
    secret = fpgas.host._running[0]._record.secret
    assert fpgas.server.http("GET", "/v1/agent/bitstreams/aes-d5005", token=secret).status == 404
    fpgas.release(request)
    admin.delete_bitstream("large")
