import pytest

from gausscore_server.engine.store.persistence.journal_folding import JournalFolding


@pytest.fixture
def no_folds(monkeypatch):
    """A server then leaves its folder as a killed one would."""

    async def never(*_):
        return False

    monkeypatch.setattr(JournalFolding, "_fold", never)
