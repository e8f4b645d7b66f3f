"""`gausscore` that polls often and folds after a few updates, so that kills land in every stage of a fold."""

if __name__ == "__main__":
    from gausscore.__main__ import main
    from gausscore_server.engine.store.persistence import journal_folding, polling

    polling._POLL_SECONDS = 0.02
    journal_folding._LARGE_BYTES = 3 * journal_folding._RECORD_BYTES
    main()
