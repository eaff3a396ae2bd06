"""Create the tables. When a later migration changes one, its present form moves here from schema.py."""

import sqlalchemy as sa
from alembic import op

from splice.store.schema import chunks, counter, entries, heartbeats, lease, records

revision = "0001"
down_revision = None


def upgrade() -> None:
    for table in (counter, records, entries, chunks, heartbeats, lease):
        op.execute(sa.schema.CreateTable(table, if_not_exists=True))
        for index in table.indexes:
            op.execute(sa.schema.CreateIndex(index, if_not_exists=True))
    for table, row in ((counter, {"revision": 0, "horizon": 0, "epoch": ""}), (lease, {"beat": 0})):
        if not op.get_bind().scalar(sa.select(table.c.id)):
            op.execute(table.insert().values(id=1, **row))
