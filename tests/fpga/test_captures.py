import struct
import tarfile

import pytest
from more_itertools import sliced

from splice.agent.config import Config, Selector
from splice.agent.discover import discover
from splice.agent.machine import Fault, Linux
from splice.agent.scan import Function, vpd_serial
from splice.agent.survey import survey
from splice.model.bitstream import Reader, read_header
from splice.protocol import Task
from splice.sim import fpga
from tests.fpga.place import ARRIA, D5005, FIRST, OLD


def test_the_captured_card_shows_its_region_and_refuses_the_captured_bitstream(captures, tmp_path):
    with tarfile.open(captures / "opae-d5005-sysfs.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    (device,) = survey(Linux(tmp_path / "tmp/sys"), Config(selectors=(Selector(id="8086:0b2b"),)), {})[0].values()
    (report,) = device.driver.describe(())
    assert (device.name, report.region.interfaces, report.region.loaded) == ("dfl", (D5005,), None)
    assert "CUSTOM_FPGA_FUNCTION_ID_INTEL_F7DF405CBD7ACF7222F144B0B93ACD18" in report.traits
    (found,) = discover(Linux(tmp_path / "tmp/sys")).devices
    assert (found.region, found.function_id) == ([D5005], fpga.FACTORY)
    task = Task(None, "prepare", 1, "0000:05:00.0", "8086", "0b2b", None, report.key, "FPGA", report.region.slots)
    with pytest.raises(Fault, match=f"built for interface {ARRIA}, and 0000:05:00.0 has {D5005}"):
        device.driver.program(task, captures / "intel-nlb-header.gbs")


def test_the_captured_bitstream_goes_only_to_its_own_kind_of_region(captures, fpgas):
    with (captures / "intel-nlb-header.gbs").open("rb") as file:
        stored = fpgas.admin.upload_bitstream("nlb", file)
    assert (stored.function_id, stored.function_name) == ("d8424dc4a4a3c413f89e433683f9040b", "nlb_400")
    assert [fpgas.program(address, "nlb").status for address in (FIRST, OLD)] == [409, 200]


def test_an_xclbin_is_read_at_the_offsets_of_xrt():
    content = bytearray(fpga.XCLBIN.ljust(496, b"\0"))
    content[304:306], content[336:352], content[352:360] = b"\xf0\1", bytes.fromhex(ARRIA), b"xilinx_u"
    content[416:432] = bytes.fromhex(D5005)
    header = read_header(bytes(content), 496)
    assert (header.interfaces, header.function_id) == ((ARRIA, "xilinx_u"), D5005)


@pytest.mark.parametrize("piece", [7, 2**20])
def test_an_older_xclbin_has_its_interface_in_a_device_tree_at_its_end(piece):
    values = [
        struct.pack(">III", 3, 33, offset) + text.encode() + bytes(4) for offset, text in ((0, D5005), (11, ARRIA))
    ]
    tree = struct.pack(">IIII", 0xD00DFEED, 0, 16, 112) + b"".join(values) + b"logic_uuid\0interface_uuid\0"
    content = bytearray(fpga.xclbin("ab" * 16, "old", bytes(2**18 + 99)))
    content[448], content[456:496] = 2, struct.pack("<I16s4xQQ", 0, b"bits", 536, 9)
    content[496:536] = struct.pack("<I16s4xQQ", 20, b"", len(content), len(tree))
    pieces = map(bytes, sliced(content + tree, piece * 31))
    assert Reader(pieces).header().interfaces == (ARRIA, "xilinx_simulated")


@pytest.mark.parametrize(
    ("content", "serial"),
    [
        (b"\x82\3\0NIC\x90\x16\0PN\2ABSN\x0eMT2113X00000  \x78", "MT2113X00000"),
        (b"\x82\3\0NIC\x91\5\0SN\2AB", None),
        (b"\x82\xff\xffNIC", None),
        (b"\x90\xff\0SN", None),
        (b"\xff" * 64, None),
    ],
)
def test_the_board_serial_is_read_from_vpd_however_that_is_broken(tmp_path, content, serial):
    (folder := tmp_path / "bus/pci/devices" / FIRST).mkdir(parents=True)
    (folder / "vpd").write_bytes(content)
    assert vpd_serial(Linux(tmp_path), Function(FIRST)) == serial
