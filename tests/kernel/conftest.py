import subprocess
from pathlib import Path

import pytest

from tests.agent.conftest import bench, shared_server, site  # noqa: F401
from tests.kernel.bench import in_rig


@pytest.fixture(scope="session")
def libvirtd():
    assert in_rig(), "This rewrites libvirt's configuration. Run it with `make test-kernel`."
    Path("/etc/libvirt/qemu.conf").write_text(
        'user="root"\ngroup="root"\nsecurity_driver="none"\ncgroup_controllers=[]\nnamespaces=[]\n'
        'stdio_handler="file"\nremember_owner=0\n'
    )
    Path("/etc/libvirt/libvirtd.conf").write_text('auth_unix_rw="none"\nauth_unix_ro="none"\n')
    command = "id libvirt-qemu || useradd --system --user-group libvirt-qemu; libvirtd --daemon"
    subprocess.run(command, shell=True, check=True)
