"""The smallest user of the store."""

import asyncio

import msgspec

from splice.store.database import Database
from splice.store.store import Store


class Note(msgspec.Struct, frozen=True):
    uuid: str
    text: str


class Notebook:
    def __init__(self, url):
        self.store = Store(Database(url))
        self.notes = self.store.table("note", Note)
        self.saying = self.notes.index(lambda note: [note.text])

    def write(self, *operations):
        async def together():
            return await asyncio.gather(*map(self.store.write, operations), return_exceptions=True)

        return asyncio.run(together())

    def read(self):
        self.store.refresh()
        return {note.uuid: note.text for note in self.notes.all()}

    def put(self, uuid, text):
        return lambda: self.notes.put(Note(uuid, text))
