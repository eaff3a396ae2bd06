"""A savepoint rolls back one attempt of an operation that goes on."""

from contextlib import suppress

from splice.model.errors import Conflict
from tests.store.notebook import Note, Notebook


def test_a_failed_attempt_leaves_no_record_callback_or_rule_input(tmp_path):
    url = f"sqlite:///{tmp_path / 'splice.db'}"
    notebook, callbacks, changes = Notebook(url), [], []
    notebook.notes.rules.append(changes.extend)

    def run_attempts():
        notebook.notes.put(Note("kept", "before"))
        with suppress(Conflict), notebook.store.savepoint():
            notebook.notes.put(Note("kept", "attempt"))
            with notebook.store.savepoint():  # succeeds, and is rolled back with the outer one
                notebook.notes.put(Note("leaked", "attempt"))
            notebook.store.after_commit(lambda: callbacks.append("attempt"))
            raise Conflict("the attempt failed")
        with notebook.store.savepoint():
            notebook.store.after_commit(lambda: callbacks.append("fallback"))

    notebook.write(run_attempts)
    assert Notebook(url).read() == {"kept": "before"} and notebook.saying("attempt") == []
    assert callbacks == ["fallback"] and changes == [(None, Note("kept", "before"))]
