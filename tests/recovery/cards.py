"""The simulated cards that these tests use."""

FIRST, SECOND = "0000:41:00.0", "0000:42:00.0"
GPU = {"id": "10de:2330", "kind": "gpu"}
DRIVE = {"id": "144d:a826", "kind": "nvme"}
NIC = {"id": "15b3:1021", "kind": "nic", "max_vfs": 4}
MDEV_PARENT = GPU | {"mdev_pool": 1, "mdev_types": {"t": 1}}
