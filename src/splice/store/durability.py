"""The database settings under which a crash or a power failure loses transactions that were committed."""

from collections.abc import Mapping

# Splice sets synchronous_commit in each session, so its configured value does not matter.
POSTGRESQL_SETTINGS = ("fsync", "full_page_writes")
MARIADB_SETTINGS = (
    "innodb_flush_log_at_trx_commit",
    "innodb_flush_method",
    "innodb_doublewrite",
    "log_bin",
    "sync_binlog",
)


def find_postgresql_corrections(settings: Mapping[str, str]) -> dict[str, str]:
    """Return a durable value for each of `settings` that can lose commits."""
    return {name: "on" for name in POSTGRESQL_SETTINGS if settings[name] != "on"}


def find_mariadb_corrections(settings: Mapping[str, str]) -> dict[str, str]:
    """Return a durable value for each of `settings` that can lose commits on a node without replicas."""
    corrections, flush_mode = {}, settings["innodb_flush_log_at_trx_commit"]
    if flush_mode not in ("1", "3"):
        corrections["innodb_flush_log_at_trx_commit"] = "1"
    # With a binary log, only flush mode 3 flushes InnoDB's commit record. The others recover it from the binary log.
    if settings["log_bin"] == "ON" and settings["sync_binlog"] != "1" and flush_mode != "3":
        corrections["sync_binlog"] = "1"
    if settings.get("innodb_flush_method") in ("nosync", "littlesync"):
        corrections["innodb_flush_method"] = "O_DIRECT"
    if settings["innodb_doublewrite"] == "OFF":
        corrections["innodb_doublewrite"] = "ON"
    return corrections


def format_corrections(settings: Mapping[str, str], corrections: Mapping[str, str]) -> str:
    current = " and ".join(f"{name} = {settings[name]}" for name in corrections)
    required = " and ".join(f"{name} = {value}" for name, value in corrections.items())
    return f"with {current}, a crash can lose commits. Set {required} in the database's configuration"
