"""cyborg-tempest-plugin, with its tests of the new policy defaults turned on."""

import re
import shutil

from tests.openstack import stack

# These three demand a 500 for bad input.
DEMAND_500 = {
    "test_create_device_profile_name_is_null",
    "test_create_device_profile_name_to_long",
    "test_create_device_profile_server_fault",
}


def test_tempest_passes_but_where_it_demands_a_500(cloud, tmp_path):
    cloud.flavor("plain")
    shutil.copy(stack.conf("tempest", image=cloud.image)[1], tmp_path / "tempest.conf")
    tests = stack.packages() / "cyborg_tempest_plugin/tests"
    command = ("python", "-m", "unittest", "discover", "-v", "-s", tests, "-t", stack.packages())
    output = stack.run(*command, check=False, TEMPEST_CONFIG_DIR=tmp_path).stderr
    (tmp_path / "output.txt").write_text(output)
    assert set(re.findall(r"^(?:FAIL|ERROR): \S*?(\w+)(?:\[.*)?(?: \(.*)?$", output, re.M)) == DEMAND_500, output
    assert len(re.findall(r"\bok$", output, re.M)) == 41, output
    for arq in cloud.arqs():  # it leaves some of its unbound ones behind
        cloud.call("accelerator", "DELETE", f"/accelerator_requests/{arq['uuid']}")
