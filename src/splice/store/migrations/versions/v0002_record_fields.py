"""Records have new fields, each with a default. No table changes: the version makes older releases refuse the state."""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Records of schema 0001 are read as they are."""
