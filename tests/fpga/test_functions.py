import json

import pytest

from splice.client import Client
from splice.model.errors import Conflict, Invalid, NoFit
from splice.sim import fpga
from tests.fpga.place import ALVEO, ARRIA, FIRST, OLD, QAT, SECOND
from tests.instances.guests import Guests

GZIP, FILES = {"resources:CUSTOM_GZIP": 1}, ["gzip-d5005", "gzip-arria10", "gzip-u250"]
COMPRESSOR = {"resources:CUSTOM_QAT": 1, "trait:CUSTOM_QAT_DC": "required"}


def test_a_function_gets_each_kind_of_region_its_own_bitstream(fpgas):
    assert fpgas.admin.create_function("gzip", bitstreams=FILES).devices == 4
    fpgas.request({"resources:CUSTOM_GZIP": 4})
    assert [fpgas.device(each).bitstream for each in (SECOND, OLD, ALVEO)] == FILES
    with pytest.raises(NoFit):
        fpgas.request({"resources:FPGA": 1})


def test_ranked_alternatives_come_in_order_whatever_is_loaded_or_preferred(fpgas):
    fpgas.admin.create_function("gzip", [COMPRESSOR], FILES[:2])
    fpgas.admin.program(fpgas.device(OLD).name, "gzip-arria10")
    ranked = [each["mappings"]["_g"][0] for each in fpgas.candidates(GZIP)]
    assert ranked[:2] == [fpgas.provider(QAT), fpgas.provider(OLD)] and len(ranked) == 4
    assert [each["mappings"]["_g"] for each in fpgas.candidates(GZIP, limit=1)] == [ranked[:1]]
    keen = GZIP | {"trait:CUSTOM_FPGA_PRODUCT_ID_0B2B": "preferred"}
    assert [fpgas.card_of(fpgas.request(keen)) for _ in range(5)] == [QAT, QAT, OLD, FIRST, SECOND]


def test_a_preferred_trait_orders_and_never_excludes(fpgas):
    group = {"resources:FPGA": 1, "trait:CUSTOM_FPGA_XILINX": "preferred"}
    assert [fpgas.card_of(fpgas.request(group)) for _ in range(2)] == ["0000:af:00.1", FIRST]


def test_claims_of_two_functions_share_one_region(fpgas):
    fpgas.upload("aes-arria10", ARRIA)
    fpgas.admin.create_function("gzip", bitstreams=["gzip-arria10"])
    fpgas.admin.create_function("aes", bitstreams=["aes-arria10"])
    (candidate,) = fpgas.candidates(GZIP)
    instance = fpgas.claim(candidate)
    assert not fpgas.candidates({"resources:CUSTOM_AES": 1})
    assert fpgas.bind(fpgas.profile(GZIP), fpgas.provider(OLD), instance).status == 202
    assert [arq["state"] for arq in fpgas.resolved(instance)] == ["Bound"]
    assert fpgas.device(OLD).bitstream == "gzip-arria10"


def test_a_claim_on_a_device_that_no_longer_serves_the_function_is_not_bound(fpgas):
    fpgas.admin.create_function("gzip", bitstreams=["gzip-arria10"])
    instance = fpgas.claim(fpgas.candidates(GZIP)[0])
    fpgas.admin.create_function("gzip", [COMPRESSOR], replace=True)
    reply = fpgas.bind(fpgas.profile(GZIP), fpgas.provider(OLD), instance)
    assert reply.status == 409 and "no longer serves" in reply.body["error_message"]


def test_a_trait_that_an_operator_sets_decides_who_serves_a_function(fpgas):
    fpgas.admin.create_function("gzip", [{"resources:FPGA": 1, "trait:CUSTOM_TESTED": "required"}], FILES)
    assert not fpgas.candidates(GZIP)
    path = f"/placement/resource_providers/{fpgas.provider(OLD)}/traits"
    body = fpgas.server.http("GET", path).body
    assert fpgas.server.http("PUT", path, body | {"traits": [*body["traits"], "CUSTOM_TESTED"]}).status == 200
    assert fpgas.card_of(fpgas.request(GZIP)) == OLD


def test_replacing_a_function_leaves_its_holders_and_their_neighbours_alone(fpgas):
    fpgas.admin.create_function("gzip", [COMPRESSOR])
    request = fpgas.request(GZIP)
    fpgas.admin.create_function("gzip", bitstreams=["gzip-arria10"], replace=True)
    assert fpgas.card_of(fpgas.request(GZIP)) == OLD
    with pytest.raises(NoFit):
        fpgas.request(GZIP)
    assert fpgas.card_of(fpgas.request(COMPRESSOR)) == QAT
    fpgas.release(request)
    assert "CUSTOM_GZIP" not in fpgas.device(QAT).total


def test_a_flavor_gets_a_programmed_device_and_keeps_it_through_a_resize(fpgas):
    guests = Guests(fpgas.admin)
    fpgas.admin.create_function("gzip", bitstreams=["gzip-arria10"])
    profile = fpgas.profile({"resources:FPGA": 1, "accel:bitstream_id": "gzip-u250"})
    for name, vcpus in (("small", 2), ("large", 4)):
        guests.flavor(name, vcpus, resources__CUSTOM_GZIP=1, accel__device_profile=profile)
    made = guests.create("guest", "small", start=True)
    assert [fpgas.device(each).bitstream for each in (OLD, ALVEO)] == FILES[1:]
    guests.act("guest", "stop")
    assert guests.act("guest", "resize", flavor="large").bindings == made.bindings
    assert fpgas.region(OLD).programmings == fpgas.region(ALVEO).programmings == 1


def test_a_function_that_could_not_work_is_refused_with_the_cause(fpgas):
    admin = fpgas.admin
    admin.create_function("gzip", bitstreams=FILES)
    for name, groups, files, cause in (
        ("GZIP", [COMPRESSOR], [], "already a function gzip"),
        ("qat", [], FILES, "CUSTOM_QAT, which providers have"),
        ("a b", [COMPRESSOR], [], "will not do"),
        ("x", [], [], "Give the function a bitstream"),
        ("x", [], ["absent"], "There is no bitstream absent"),
        ("x", [], ["gzip-d5005", "aes-d5005"], "both for interface"),
        ("x", [GZIP], [], "is a function"),
        ("x", [{"resources:FPGA": 2}], [], "one unit"),
        ("x", [COMPRESSOR, COMPRESSOR | {"resources:FPGA": 1}], [], "only group"),
    ):
        with pytest.raises((Invalid, Conflict), match=cause):
            admin.create_function(name, groups, files)
    with pytest.raises(Invalid, match="its own bitstreams"):
        fpgas.profile(GZIP | {"accel:bitstream_id": "aes-d5005"})
    with pytest.raises(Conflict, match="function gzip"):
        admin.delete_bitstream(FILES[0])
    admin.create_function("by-name", [{"resources:FPGA": 1, "accel:function_name": "aes"}])
    with pytest.raises(Conflict, match="function by-name"):
        admin.delete_bitstream("aes-d5005")
    early = fpgas.profile({"resources:CUSTOM_LATE": 1, "accel:bitstream_id": "aes-d5005"})
    with pytest.raises(Conflict, match=early):
        admin.create_function("late", [COMPRESSOR])
    useless = admin.create_function("useless", [COMPRESSOR | {"accel:bitstream_id": "aes-d5005"}])
    assert "No CUSTOM_QAT can be programmed" in useless.warnings[0] and "No device serves" in useless.warnings[1]
    admin.delete_function("by-name")
    profile = fpgas.profile(GZIP)
    with pytest.raises(Conflict, match=profile):
        admin.delete_function("gzip")
    admin.delete_profile(profile)
    admin.delete_function("gzip")
    assert fpgas.device(OLD).total == {"FPGA": 1}


def test_the_command_takes_files_and_a_user_sees_only_the_name(fpgas, tmp_path):
    (file := tmp_path / "my gzip.gbs").write_bytes(fpga.gbs(ARRIA, "gzip"))
    made = fpgas.server.cli("function", "create", "gzip", "resources:CUSTOM_QAT=1", "-b", str(file), "--json")
    expected = [{"resources:CUSTOM_QAT": "1"}, {"resources:FPGA": "1", "accel:bitstream_id": "my_gzip.gbs"}]
    assert json.loads(made.stdout)["groups"] == expected, made.stderr
    assert "my_gzip.gbs" in fpgas.server.cli("bitstream", "list").stdout
    (seen,) = Client(fpgas.server.url, fpgas.admin.create_token(fpgas.name()).secret).functions()
    assert (seen.resource_class, seen.groups) == ("CUSTOM_GZIP", ())
