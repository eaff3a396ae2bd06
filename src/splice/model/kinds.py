"""The default resource class of each kind of device."""

DEFAULT_CLASSES = frozendict(gpu="PGPU", fpga="FPGA", nic="CUSTOM_NIC", qat="CUSTOM_QAT", nvme="CUSTOM_SSD")
